//! Copies from the host that return before they have run.

use std::collections::VecDeque;
use std::thread;

use cudarc::driver::sys;
use ferrofuse_ir::Result;

use super::context::{Context, Event, PinnedMemory, Stream};
use crate::native::driver::{Address, call};

/// The driver puts a copy of up to this size into the queue itself, and does not wait.
const INLINE_BYTES: usize = 64 << 10;
const BUFFER_BYTES: usize = 16 << 20;
const BUFFERS: usize = 3;
/// What one thread copies into a buffer. A single core is slower than the bus, above all from a mapped file.
const SHARE_BYTES: usize = 4 << 20;
const MAX_THREADS: usize = 8;

/// Pinned buffers that large copies pass through in turn, each with the event that marks its last use.
#[derive(Default)]
pub struct Staging(VecDeque<(PinnedMemory, Event)>);

impl Staging {
    /// Queues a copy. The caller may reuse `bytes` at once.
    ///
    /// # Safety
    /// `to` has room for the bytes.
    pub unsafe fn upload(
        &mut self,
        context: &'static Context,
        stream: &Stream,
        to: Address,
        bytes: &[u8],
    ) -> Result<()> {
        let driver = context.enter()?;
        if bytes.len() <= INLINE_BYTES {
            // SAFETY: the driver has read ordinary host memory by the time that it returns.
            return unsafe {
                call!(driver, cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), stream.raw()))
            };
        }
        for (piece, to) in bytes.chunks(BUFFER_BYTES).zip((to..).step_by(BUFFER_BYTES)) {
            let buffer = self.idle_buffer(context)?;
            // SAFETY: the buffer is at least this long, and nothing else uses it until its event has passed.
            unsafe {
                let staged = std::slice::from_raw_parts_mut(buffer.raw().cast::<u8>(), piece.len());
                copy_in_parallel(piece, staged);
                call!(driver, cuMemcpyHtoDAsync_v2(to, staged.as_ptr().cast(), staged.len(), stream.raw()))?;
            }
            self.0.push_back((buffer, context.record_event(stream)?));
        }
        Ok(())
    }

    fn idle_buffer(&mut self, context: &'static Context) -> Result<PinnedMemory> {
        let full = self.0.len() == BUFFERS;
        match self.0.pop_front_if(|_| full) {
            Some((buffer, last_use)) => context.wait(&last_use).map(|()| buffer),
            None => context.pinned(BUFFER_BYTES),
        }
    }
}

pub fn copy_in_parallel(from: &[u8], to: &mut [u8]) {
    let share = SHARE_BYTES.max(from.len().div_ceil(MAX_THREADS));
    thread::scope(|scope| {
        let mut shares = from.chunks(share).zip(to.chunks_mut(share));
        let own = shares.next();
        for (from, to) in shares {
            scope.spawn(|| to.copy_from_slice(from));
        }
        if let Some((from, to)) = own {
            to.copy_from_slice(from);
        }
    });
}
