//! Decides whether NCCL carries a group's arrays, and turns exchanges into its work on the card's stream.

use ferrofuse_ir::Param;

use super::Group;
use super::exchange::Kind;
use crate::error::{bail, ensure};
use crate::runtime::Routine;
use crate::{Device, Result};

pub(super) struct Nccl {
    device: Device,
    #[cfg(feature = "cuda")]
    communicator: &'static ferrofuse_cuda::Communicator,
}

impl Group {
    /// NCCL, if it carries this group's arrays on a device.
    pub(super) fn nccl_for(&self, device: &Device) -> Option<&Nccl> {
        self.0.nccl.as_ref().filter(|nccl| nccl.device.same_hardware(device))
    }
}

impl Nccl {
    /// Joins the ranks' cards, unless MPI is to carry their arrays. All ranks call it.
    pub fn connect(group: &Group, device: &Device, have_own_cards: bool) -> Result<Option<Nccl>> {
        // A launcher may not pass a variable on to other machines, so rank 0 decides.
        let asked = std::env::var("FERROFUSE_COLLECTIVES").unwrap_or_default();
        match &*String::from_utf8_lossy(&group.broadcast_bytes(asked.as_bytes(), 0)) {
            "" | "auto" if have_own_cards && group.size() > 1 => Nccl::open(group, device).map(Some),
            "" | "auto" | "mpi" => Ok(None),
            "nccl" => {
                ensure!(have_own_cards, Device, "FERROFUSE_COLLECTIVES=nccl needs an NVIDIA card for each rank");
                Nccl::open(group, device).map(Some)
            }
            other => bail!(Value, "FERROFUSE_COLLECTIVES is `{other}`; it takes auto, mpi or nccl"),
        }
    }
}

#[cfg(feature = "cuda")]
impl Nccl {
    fn open(group: &Group, device: &Device) -> Result<Nccl> {
        let (card, share) = (card(device).unwrap_or_default(), |id: &[u8]| group.broadcast_bytes(id, 0));
        let communicator = ferrofuse_cuda::Communicator::new(card, group.rank(), group.size(), share)?;
        Ok(Nccl { device: device.clone(), communicator })
    }

    pub fn routine(&self, kind: Kind, input: Param, result: Param) -> Result<Box<dyn Routine>> {
        use ferrofuse_cuda::Collective;
        let collective = match kind {
            Kind::Gather => Collective::AllGather,
            Kind::Sum => Collective::AllSum,
            Kind::SumScatter => Collective::SumScatter,
            Kind::Broadcast(root) => Collective::Broadcast(root),
            Kind::Send(to) => Collective::Send(to),
            Kind::Receive(from) => Collective::Receive(from),
            Kind::AllToAll => unreachable!("arrays that NCCL carries are gathered whole"),
        };
        Ok(Box::new(self.communicator.program(collective, input, result)?))
    }
}

#[cfg(not(feature = "cuda"))]
impl Nccl {
    fn open(_: &Group, _: &Device) -> Result<Nccl> {
        unreachable!("without the CUDA back end no rank has a card")
    }

    pub fn routine(&self, _: Kind, _: Param, _: Param) -> Result<Box<dyn Routine>> {
        unreachable!("without the CUDA back end no rank has a card")
    }
}

#[cfg(feature = "cuda")]
fn card(device: &Device) -> Option<usize> {
    device.to_string().strip_prefix("cuda:")?.parse().ok()
}

/// What tells a machine's NVIDIA cards apart, whichever of them a process may see.
#[cfg(feature = "cuda")]
pub(super) fn card_address(device: &Device) -> Option<String> {
    ferrofuse_cuda::pci_address(card(device)?).ok()
}

#[cfg(not(feature = "cuda"))]
pub(super) fn card_address(_: &Device) -> Option<String> {
    None
}
