//! A set of ranks, and the bytes that they exchange on the host.

use std::fmt;
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::exchange::Channel;
use super::mpi::{Comm, Pause, Tag};
use super::nccl::{self, Nccl};
use super::{Launch, abort, watchdog};
use crate::error::ensure;
use crate::graph::Node;
use crate::ordering::argsort;
use crate::{Device, Result};

/// A waiting rank spins for this long, yielding its core. After that it sleeps, for a hundredth of the time so far.
const SPIN_TIME: Duration = Duration::from_millis(5);
/// It spins this much longer for each KiB to transfer. MPI moves a large message in small fragments, and only while both
/// ranks poll, so a rank that sleeps between polls holds the transfer to some tens of MB/s.
const SPIN_TIME_PER_KIB: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// Some processes that work together, numbered from 0. It is cheap to clone, and lasts as long as the process.
#[derive(Clone)]
pub struct Group(pub(super) Arc<Inner>);

pub(super) struct Inner {
    /// Absent in a process that was started by itself.
    comm: Option<Comm>,
    members: Vec<Member>,
    device: Device,
    timeout: Duration,
    pub nccl: Option<Nccl>,
    pub traffic: Mutex<Traffic>,
    /// The last exchange that was made on each channel, outside any transform.
    pub latest: Mutex<Vec<(Channel, Weak<Node>)>>,
}

/// A rank of the world, and what it runs on.
#[derive(Clone)]
struct Member {
    world_rank: usize,
    /// Equal for ranks that share a device.
    hardware: String,
    is_nvidia: bool,
}

/// What one rank has handed to MPI for a group's arrays, from [`Group::traffic`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The collectives, sends and receives.
    pub calls: u64,
    /// The bytes that it put into them.
    pub bytes: u64,
}

/// The group of all processes that the launcher started, or of this one alone. Later calls give the same group.
///
/// NCCL carries the arrays if each rank's [current device](Device::current) is an NVIDIA card of its own. Ranks that
/// may use the same cores divide them, so call any [`set_threads`](crate::set_threads) after this.
pub fn init() -> Result<Group> {
    static WORLD: OnceLock<Result<Group>> = OnceLock::new();
    WORLD.get_or_init(|| Launch::current().map_or_else(|| Ok(Group::alone()), Group::world)).clone()
}

impl Group {
    fn alone() -> Group {
        let member = Member { world_rank: 0, hardware: String::new(), is_nvidia: false };
        Group::new(None, vec![member], Device::current(), Duration::MAX, None)
    }

    fn new(comm: Option<Comm>, members: Vec<Member>, device: Device, timeout: Duration, nccl: Option<Nccl>) -> Group {
        let (traffic, latest) = Default::default();
        Group(Arc::new(Inner { comm, members, device, timeout, nccl, traffic, latest }))
    }

    fn world(launch: Launch) -> Result<Group> {
        let (device, timeout) = (Device::current(), watchdog::timeout()?);
        device.check()?;
        let comm = watchdog::within_timeout(launch.rank, timeout, Comm::world)?;
        ensure!(
            comm.size == launch.size,
            Device,
            "the launcher started {} ranks, and MPI sees {}: set FERROFUSE_MPI_LIB to the launcher's own library, or \
             give srun --mpi=pmix",
            launch.size,
            comm.size
        );
        watchdog::start(comm, timeout)?;

        let unknown = |world_rank| Member { world_rank, hardware: String::new(), is_nvidia: false };
        let world = Group::new(Some(comm), (0..comm.size).map(unknown).collect(), device.clone(), timeout, None);
        let host = comm.host_name();
        let cores = world.all_gather_bytes(format!("{host} {}", allowed_cores()).as_bytes());
        let sharers = cores.iter().filter(|&other| *other == cores[comm.rank]).count();
        if sharers > 1 {
            crate::set_threads((ferrofuse_cpu::cores() / sharers).max(1));
        }

        let hardware = match nccl::card_address(&device) {
            Some(address) => format!("pci {address} {host}"),
            None => format!("{device} {host}"),
        };
        let member = |(world_rank, hardware): (usize, Vec<u8>)| {
            let hardware = String::from_utf8_lossy(&hardware).into_owned();
            Member { world_rank, is_nvidia: hardware.starts_with("pci"), hardware }
        };
        world.connect(comm, world.all_gather_bytes(hardware.as_bytes()).into_iter().enumerate().map(member).collect())
    }

    /// A group of these members with this one's settings, over NCCL if that can connect them.
    fn connect(&self, comm: Comm, members: Vec<Member>) -> Result<Group> {
        let is_alone = |member: &Member| members.iter().filter(|other| other.hardware == member.hardware).count() == 1;
        let have_own_cards = members.iter().all(|member| member.is_nvidia && is_alone(member));
        let group = |nccl| Group::new(Some(comm), members.clone(), self.0.device.clone(), self.0.timeout, nccl);
        Nccl::connect(&group(None), &self.0.device, have_own_cards).map(group)
    }

    /// The number of this process.
    pub fn rank(&self) -> usize {
        self.0.comm.map_or(0, |comm| comm.rank)
    }

    /// How many processes there are.
    pub fn size(&self) -> usize {
        self.0.members.len()
    }

    /// The group of those ranks that give the same `color`, numbered by their `key` and then by their rank here.
    ///
    /// All ranks must call it.
    pub fn split(&self, color: usize, key: usize) -> Result<Group> {
        let Some(comm) = self.0.comm else { return Ok(self.clone()) };
        let given = self.all_gather_bytes(bytemuck::bytes_of(&[color, key]));
        let given: Vec<[usize; 2]> = given.iter().map(|bytes| bytemuck::pod_read_unaligned(bytes)).collect();
        let mut ranks = argsort(&given.iter().map(|&[_, key]| key as u64).collect::<Vec<_>>());
        ranks.retain(|&rank| given[rank][0] == color);
        let new_rank = ranks.iter().take_while(|&&rank| rank != comm.rank).count();
        self.connect(comm.split(ranks[0], new_rank)?, ranks.iter().map(|&rank| self.0.members[rank].clone()).collect())
    }

    /// How many of the ranks run on the same device as this one, itself included.
    pub fn ranks_on_device(&self) -> usize {
        let own = &self.0.members[self.rank()].hardware;
        self.0.members.iter().filter(|member| member.hardware == *own).count()
    }

    /// What carries the arrays on the rank's device: `"nccl"`, `"mpi"`, or in a group of one `"none"`.
    pub fn transport(&self) -> &'static str {
        match (&self.0.nccl, self.size()) {
            (Some(_), _) => "nccl",
            (None, 1) => "none",
            (None, _) => "mpi",
        }
    }

    /// What this rank has handed to MPI so far. NCCL's work is replayed on the device, and is not counted.
    pub fn traffic(&self) -> Traffic {
        *self.0.traffic.lock()
    }

    /// Every rank's bytes, of any lengths, in the order of the ranks. All must call it, and it waits for them.
    pub fn all_gather_bytes(&self, own: &[u8]) -> Vec<Vec<u8>> {
        (0..self.size()).map(|root| self.broadcast_bytes(own, root)).collect()
    }

    /// The bytes that `root` gives. All ranks must call it, and what the others give is ignored.
    ///
    /// # Panics
    ///
    /// If there is no such rank.
    pub fn broadcast_bytes(&self, bytes: &[u8], root: usize) -> Vec<u8> {
        assert!(root < self.size(), "a group of {} has no rank {root}", self.size());
        if root == self.rank() {
            for to in (0..self.size()).filter(|&to| to != root) {
                self.with_mpi(Some(to), bytes.len(), |comm, pause| comm.send(bytes, to, Tag::Bytes, pause));
            }
            return bytes.to_vec();
        }
        let length = self.with_mpi(Some(root), 0, |comm, pause| next_length(comm, root, Tag::Bytes, pause));
        let mut bytes = vec![0; length];
        self.with_mpi(Some(root), length, |comm, pause| comm.receive(&mut bytes, root, Tag::Bytes, pause));
        bytes
    }

    /// Runs a transfer of about `bytes` with one `peer`, or else with all ranks.
    ///
    /// A failure ends the job, as the others could only hang.
    pub(super) fn with_mpi<T>(
        &self,
        peer: Option<usize>,
        bytes: usize,
        transfer: impl FnOnce(Comm, Pause) -> Result<T>,
    ) -> T {
        let comm = self.0.comm.expect("only a launched process has others to talk to");
        let awaited = peer.map_or(&self.0.members[..], |peer| &self.0.members[peer..=peer]);
        let start = Instant::now();
        let mut peer_ended_at = None;
        let spin_time = SPIN_TIME + SPIN_TIME_PER_KIB.mul_f64(bytes as f64 / 1024.0);
        let mut pause = || {
            let waited = start.elapsed();
            if waited < spin_time {
                thread::yield_now();
            } else {
                thread::sleep((waited / 100).min(LONGEST_SLEEP));
            }
            // What a rank sent before it ended may still be on its way.
            if let Some(member) = awaited.iter().find(|member| watchdog::is_leaving(member.world_rank))
                && peer_ended_at.get_or_insert_with(Instant::now).elapsed() > self.0.timeout
            {
                abort(format_args!("rank {} has ended, and this one still waits for it", member.world_rank));
            }
        };
        transfer(comm, &mut pause).unwrap_or_else(|error| abort(error))
    }
}

/// Waits for the next message from a rank, and gives its length.
pub(super) fn next_length(comm: Comm, from: usize, tag: Tag, pause: Pause) -> Result<usize> {
    loop {
        match comm.probe(from, tag)? {
            Some(length) => return Ok(length),
            None => pause(),
        }
    }
}

/// The cores that the launcher has bound this process to, where the system tells.
fn allowed_cores() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().find(|line| line.starts_with("Cpus_allowed_list")).unwrap_or_default().to_owned()
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let members: Vec<usize> = self.0.members.iter().map(|member| member.world_rank).collect();
        f.debug_struct("Group").field("rank", &self.rank()).field("world_ranks", &members).finish()
    }
}
