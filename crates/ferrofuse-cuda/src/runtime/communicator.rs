//! Joins cards by NCCL. Its collectives are programs, so they are queued and recorded like any kernel.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{self, ncclDataType_t, ncclRedOp_t};
use ferrofuse_ir::{BackendError, DType, Param, Program, Result};

use super::Card;
use super::program::Linked;
use crate::native::Installation;
use crate::native::bindings::{Object, invoke};
use crate::native::driver::{Address, call};
use crate::native::nccl::Nccl;

/// One card's place among those of several processes. It lasts as long as the process.
pub struct Communicator {
    card: &'static Card,
    nccl: Nccl,
    object: Object<sys::ncclComm_t>,
}

/// What a program of a [`Communicator`] makes of each rank's input.
#[derive(Clone, Copy, Debug)]
pub enum Collective {
    /// All inputs, one after another.
    AllGather,
    /// The sum of all inputs, which are floats.
    AllSum,
    /// This rank's equal part of that sum.
    SumScatter,
    /// The input of this rank.
    Broadcast(usize),
    /// The input, which also goes to this rank.
    Send(usize),
    /// What this rank sends.
    Receive(usize),
}

/// A collective with its sizes.
pub struct Transfer {
    communicator: &'static Communicator,
    collective: Collective,
    input: Param,
    result: Param,
    /// That of the elements where they are summed, and else bytes.
    dtype: ncclDataType_t,
}

macro_rules! nccl {
    ($nccl:expr, $name:ident($($argument:expr),*)) => {
        $nccl.check(invoke!($nccl.api, $name($($argument),*)), stringify!($name))
    };
}

impl Communicator {
    /// Waits for all ranks. Each calls `share` once with some bytes, and must get back those of rank 0.
    pub fn new(
        card: usize,
        rank: usize,
        size: usize,
        share: impl FnOnce(&[u8]) -> Vec<u8>,
    ) -> Result<&'static Communicator> {
        let (card, nccl) = (Card::get(card)?, Nccl::find(Installation::get()?.driver.version / 1000)?);
        card.context.enter()?;
        let (mut id, mut object) = (sys::ncclUniqueId { internal: [0; _] }, null_mut());
        if rank == 0 {
            // SAFETY: the pointer is to a live id.
            unsafe { nccl!(nccl, ncclGetUniqueId(&mut id)) }?;
        }
        let shared = share(&id.internal.map(|byte| byte.to_ne_bytes()[0]));
        id.internal.iter_mut().zip(shared).for_each(|(own, shared)| *own = shared as _);
        // SAFETY: the card's context is current, and the pointer is to a live object.
        unsafe { nccl!(nccl, ncclCommInitRank(&mut object, size as c_int, id, rank as c_int)) }?;
        Ok(Box::leak(Box::new(Communicator { card, nccl, object: Object(object) })))
    }

    /// A program whose launches bind an input and then a result. Their sizes must be those that the collective has.
    pub fn program(&'static self, collective: Collective, input: Param, result: Param) -> Result<Program> {
        let dtype = match (collective, input.dtype) {
            (Collective::AllSum | Collective::SumScatter, dtype) => match dtype {
                DType::F16 => ncclDataType_t::ncclFloat16,
                DType::BF16 => ncclDataType_t::ncclBfloat16,
                DType::F32 => ncclDataType_t::ncclFloat32,
                DType::F64 => ncclDataType_t::ncclFloat64,
                _ => return Err(BackendError::Unsupported(format!("NCCL sums floats, and not {dtype}"))),
            },
            _ => ncclDataType_t::ncclUint8,
        };
        Ok(Linked::transfer(Transfer { communicator: self, collective, input, result, dtype }, vec![input, result]))
    }
}

impl Transfer {
    /// # Safety
    /// The addresses are those of the input and of the result, and the stream is one of the communicator's card.
    pub unsafe fn run(&self, from: Address, to: Address, stream: CUstream) -> Result<()> {
        let &Transfer { communicator: Communicator { card, nccl, object }, input, result, dtype, .. } = self;
        let (source, target, comm, sum) = (from as *const c_void, to as *mut c_void, object.0, ncclRedOp_t::ncclSum);
        let on: sys::cudaStream_t = stream.cast();
        // SAFETY: the caller's promise.
        unsafe {
            match self.collective {
                Collective::AllGather => nccl!(nccl, ncclAllGather(source, target, input.bytes(), dtype, comm, on)),
                Collective::AllSum => nccl!(nccl, ncclAllReduce(source, target, result.len, dtype, sum, comm, on)),
                Collective::SumScatter => {
                    nccl!(nccl, ncclReduceScatter(source, target, result.len, dtype, sum, comm, on))
                }
                Collective::Broadcast(root) => {
                    nccl!(nccl, ncclBroadcast(source, target, result.bytes(), dtype, root as c_int, comm, on))
                }
                Collective::Receive(peer) => {
                    nccl!(nccl, ncclRecv(target, result.bytes(), dtype, peer as c_int, comm, on))
                }
                Collective::Send(peer) => {
                    nccl!(nccl, ncclSend(source, input.bytes(), dtype, peer as c_int, comm, on))?;
                    copy(card, from, to, input.bytes(), stream)
                }
            }
        }
    }
}

/// # Safety
/// Both ranges have this length.
unsafe fn copy(card: &Card, from: Address, to: Address, bytes: usize, stream: CUstream) -> Result<()> {
    use cudarc::driver::sys;
    let driver = card.context.enter()?;
    // SAFETY: the caller's promise.
    unsafe { call!(driver, cuMemcpyDtoDAsync_v2(to, from, bytes, stream)) }
}
