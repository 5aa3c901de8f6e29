//! Gathers dispatches and copies into submissions, and moves data to and from the host.

use std::sync::mpsc;

use ferrofuse_ir::Result;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use wgpu::{BufferUsages, COPY_BUFFER_ALIGNMENT};

use super::gpu::{Gpu, Submission};
use super::pass_counter::PassCounter;

/// The commands after which a batch is submitted, so that the GPU works while the host goes on.
const BATCH_COMMANDS: usize = 256;

/// The bytes that pass through staging memory at a time.
const TRANSFER_BYTES: usize = 32 << 20;

/// The size of the reusable buffers for small reads, and the largest read that is staged ahead.
const SMALL_READ: usize = 16 << 10;

/// The most reads that are staged at one fence.
const STAGED_READS: usize = 8;

/// A range of a buffer.
#[derive(Clone, Debug)]
pub(super) struct Span {
    pub buffer: wgpu::Buffer,
    pub offset: u64,
    pub bytes: u64,
}

/// One run of a pipeline, ready to encode.
#[derive(Clone, Debug)]
pub(super) struct Dispatch {
    pub pipeline: wgpu::ComputePipeline,
    pub bindings: wgpu::BindGroup,
    pub groups: u32,
    /// An estimate of its operations.
    pub work: u64,
}

/// A point in the queue, with the copies for the host that were made there. Each serves one read.
#[derive(Debug)]
pub(super) struct QueueFence {
    pub submission: Submission,
    staged: Mutex<Vec<(Span, Staged)>>,
}

/// A buffer that the host can map, which a queued copy fills. Its last bytes are for the counter of a [`PassCounter`].
#[derive(Debug)]
struct Staged {
    buffer: wgpu::Buffer,
    /// What that counter should be.
    passes: u32,
}

enum Command {
    Dispatch(Dispatch),
    Copy(Span, Span),
}

/// The work that has not been submitted yet.
#[derive(Default)]
struct Batch {
    commands: Vec<Command>,
    /// The buffers that the commands use.
    buffers: FxHashSet<wgpu::Buffer>,
    work: u64,
    /// Whether wgpu holds writes, which it runs ahead of the next submission's commands.
    has_writes: bool,
    /// The bytes written since the queue last waited for its writes.
    written: usize,
    /// What the host will read after the next fence.
    prefetched: Vec<Span>,
    /// The increments of a [`PassCounter`] that have been queued since the device was opened.
    passes: u32,
    last: Submission,
}

/// The device's one in-order queue.
pub(super) struct Queue {
    pub gpu: Gpu,
    work_limit: u64,
    pass_counter: Option<PassCounter>,
    batch: Mutex<Batch>,
    spare_staging: Mutex<Vec<wgpu::Buffer>>,
}

impl Span {
    /// The whole words that cover it.
    fn aligned(&self) -> Span {
        let offset = self.offset - self.offset % COPY_BUFFER_ALIGNMENT;
        let end = (self.offset + self.bytes).next_multiple_of(COPY_BUFFER_ALIGNMENT);
        Span { buffer: self.buffer.clone(), offset, bytes: end - offset }
    }

    fn covers(&self, part: &Span) -> bool {
        self.buffer == part.buffer && self.offset <= part.offset && part.offset + part.bytes <= self.offset + self.bytes
    }

    /// Its piece number `index`, when it is cut into pieces of [`TRANSFER_BYTES`].
    fn piece(&self, index: usize) -> Span {
        let start = (index * TRANSFER_BYTES) as u64;
        let bytes = (self.bytes - start).min(TRANSFER_BYTES as u64);
        Span { buffer: self.buffer.clone(), offset: self.offset + start, bytes }
    }

    /// As many bytes at the start of another buffer.
    fn within(&self, buffer: &wgpu::Buffer) -> Span {
        Span { buffer: buffer.clone(), offset: 0, bytes: self.bytes }
    }
}

impl Batch {
    fn copy(&mut self, from: Span, to: Span) {
        self.buffers.extend([from.buffer.clone(), to.buffer.clone()]);
        self.commands.push(Command::Copy(from, to));
    }
}

impl Queue {
    pub fn new(gpu: Gpu, work_limit: u64, pass_counter: Option<PassCounter>) -> Queue {
        Queue { gpu, work_limit, pass_counter, batch: Mutex::default(), spare_staging: Mutex::default() }
    }

    /// Queues dispatches that use these buffers. Without a list of buffers they are submitted at once.
    pub fn dispatch(&self, dispatches: &[Dispatch], buffers: Option<Vec<wgpu::Buffer>>) -> Result<()> {
        let mut batch = self.batch.lock();
        for dispatch in dispatches {
            // A watchdog may time a whole submission, not just each dispatch in it.
            if batch.commands.len() >= BATCH_COMMANDS || batch.work + dispatch.work > self.work_limit {
                self.submit(&mut batch)?;
            }
            batch.work += dispatch.work;
            batch.commands.push(Command::Dispatch(dispatch.clone()));
        }
        match buffers {
            Some(buffers) => batch.buffers.extend(buffers),
            None => _ = self.submit(&mut batch)?,
        }
        self.gpu.check()
    }

    /// Queues a copy of whole words. wgpu copies only between two buffers, so a copy within one goes through a
    /// temporary.
    pub fn copy(&self, from: &Span, to: &Span) -> Result<()> {
        let (from, to) = (from.aligned(), to.aligned());
        if from.buffer != to.buffer {
            self.push_copy(&mut self.batch.lock(), from, to);
            return self.gpu.check();
        }
        let temporary =
            self.gpu.buffer(from.piece(0).bytes as usize, BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?;
        let mut batch = self.batch.lock();
        for index in 0..(from.bytes as usize).div_ceil(TRANSFER_BYTES) {
            let middle = from.piece(index).within(&temporary);
            self.push_copy(&mut batch, from.piece(index), middle.clone());
            self.push_copy(&mut batch, middle, to.piece(index));
        }
        Ok(())
    }

    /// Queues a copy from the host, which pads the last word with zeros.
    pub fn write(&self, to: &Span, bytes: &[u8]) -> Result<()> {
        let mut batch = self.batch.lock();
        if batch.buffers.contains(&to.buffer) {
            self.submit(&mut batch)?;
        }
        for (index, piece) in bytes.chunks(TRANSFER_BYTES).enumerate() {
            let (words, rest) = piece.split_at(piece.len() - piece.len() % COPY_BUFFER_ALIGNMENT as usize);
            let offset = to.piece(index).offset;
            self.gpu.queue.write_buffer(&to.buffer, offset, words);
            if !rest.is_empty() {
                let mut last = [0; COPY_BUFFER_ALIGNMENT as usize];
                last[..rest.len()].copy_from_slice(rest);
                self.gpu.queue.write_buffer(&to.buffer, offset + words.len() as u64, &last);
            }
            batch.has_writes = true;
            batch.written += piece.len();
            // Staging memory is freed only once its copy has run; without a wait, a model would be held twice.
            if batch.written >= 4 * TRANSFER_BYTES {
                batch.written = 0;
                self.gpu.wait(self.submit(&mut batch)?)?;
            }
        }
        self.gpu.check()
    }

    /// Notes that the host will read a range after the next fence. Only a few small ranges are staged.
    pub fn prefetch_read(&self, span: &Span) {
        let (mut batch, span) = (self.batch.lock(), span.aligned());
        if (1..=SMALL_READ as u64).contains(&span.bytes) && batch.prefetched.len() < STAGED_READS {
            batch.prefetched.push(span);
        }
    }

    /// Submits everything, with a copy for the host of each prefetched range.
    pub fn fence(&self) -> Result<QueueFence> {
        let mut batch = self.batch.lock();
        let mut staged = Vec::new();
        if !batch.prefetched.is_empty() {
            self.count_pass(&mut batch);
        }
        for span in std::mem::take(&mut batch.prefetched) {
            let staging = self.stage(&mut batch, &span)?;
            staged.push((span, staging));
        }
        Ok(QueueFence { submission: self.submit(&mut batch)?, staged: Mutex::new(staged) })
    }

    /// Copies to the host. Unless the range was staged at `after`, this waits for all queued work.
    pub fn read(&self, from: &Span, after: &QueueFence, into: &mut [u8]) -> Result<()> {
        let staged = after.staged.lock().extract_if(.., |(span, _)| span.covers(from)).next();
        if let Some((span, staging)) = staged {
            return self.fetch(staging, after.submission, from.offset - span.offset, into);
        }
        for (index, into) in into.chunks_mut(TRANSFER_BYTES).enumerate() {
            let (piece, mut batch) = (from.piece(index), self.batch.lock());
            self.count_pass(&mut batch);
            let staging = self.stage(&mut batch, &piece.aligned())?;
            let submission = self.submit(&mut batch)?;
            drop(batch);
            self.fetch(staging, submission, piece.offset % COPY_BUFFER_ALIGNMENT, into)?;
        }
        self.gpu.wait(after.submission)
    }

    /// Queues a copy of whole words for the host. A pass must have been counted just before, so that stale contents of
    /// the staging buffer cannot be mistaken for these.
    fn stage(&self, batch: &mut Batch, words: &Span) -> Result<Staged> {
        let bytes = (words.bytes as usize).max(SMALL_READ);
        let spare = if bytes == SMALL_READ { self.spare_staging.lock().pop() } else { None };
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let buffer = spare.map_or_else(|| self.gpu.buffer(bytes + PassCounter::BYTES, usage), Ok)?;
        batch.copy(words.clone(), words.within(&buffer));
        if let Some(PassCounter { counter, .. }) = &self.pass_counter {
            batch.copy(counter.clone(), Span { offset: bytes as u64, ..counter.within(&buffer) });
        }
        Ok(Staged { buffer, passes: batch.passes })
    }

    /// Waits for the submission that fills a staging buffer, and reads it from byte `skip` on.
    fn fetch(&self, Staged { buffer, passes }: Staged, filled: Submission, skip: u64, into: &mut [u8]) -> Result<()> {
        let (sender, mapped) = mpsc::channel();
        buffer.map_async(wgpu::MapMode::Read, .., move |outcome| _ = sender.send(outcome));
        self.gpu.wait(filled)?;
        // Another thread that waits may be the one to run the callback.
        let view = mapped.recv().ok().and_then(Result::ok).and_then(|()| buffer.get_mapped_range(..).ok());
        let view = view.ok_or_else(|| self.gpu.lose("its memory could not be read"))?;
        if self.pass_counter.is_some() && !view.ends_with(&passes.to_le_bytes()) {
            return Err(self.gpu.lose("it abandoned work, as it does when it runs out of memory or of time"));
        }
        into.copy_from_slice(&view[skip as usize..][..into.len()]);
        drop(view);
        buffer.unmap();
        if buffer.size() == (SMALL_READ + PassCounter::BYTES) as u64 {
            self.spare_staging.lock().push(buffer);
        }
        Ok(())
    }

    fn push_copy(&self, batch: &mut Batch, from: Span, to: Span) {
        self.end_pass(batch);
        batch.copy(from, to);
    }

    /// Counts the compute pass that the batch ends with, if it does.
    fn end_pass(&self, batch: &mut Batch) {
        if matches!(batch.commands.last(), Some(Command::Dispatch(_))) {
            self.count_pass(batch);
        }
    }

    fn count_pass(&self, batch: &mut Batch) {
        if let Some(pass_counter) = &self.pass_counter {
            batch.commands.push(Command::Dispatch(pass_counter.increment.clone()));
            batch.passes = batch.passes.wrapping_add(1);
        }
    }

    /// Loses the commands that have not been submitted, as a GPU does that abandons them.
    #[cfg(test)]
    pub fn abandon_batch(&self) {
        let mut batch = self.batch.lock();
        self.end_pass(&mut batch);
        batch.commands.clear();
    }

    fn submit(&self, batch: &mut Batch) -> Result<Submission> {
        self.end_pass(batch);
        let commands = std::mem::take(&mut batch.commands);
        batch.buffers.clear();
        batch.work = 0;
        if std::mem::take(&mut batch.has_writes) || !commands.is_empty() {
            batch.last = self.gpu.submit((!commands.is_empty()).then(|| self.encode(&commands)))?;
        }
        self.gpu.check().map(|()| batch.last)
    }

    /// Encodes commands, with one compute pass for each run of dispatches.
    fn encode(&self, commands: &[Command]) -> wgpu::CommandBuffer {
        let mut encoder = self.gpu.device.create_command_encoder(&Default::default());
        let mut open_pass = None;
        for command in commands {
            match command {
                Command::Dispatch(dispatch) => {
                    let begin = || encoder.begin_compute_pass(&Default::default()).forget_lifetime();
                    let pass = open_pass.get_or_insert_with(begin);
                    pass.set_pipeline(&dispatch.pipeline);
                    pass.set_bind_group(0, &dispatch.bindings, &[]);
                    pass.dispatch_workgroups(dispatch.groups, 1, 1);
                }
                Command::Copy(from, to) => {
                    open_pass = None;
                    encoder.copy_buffer_to_buffer(&from.buffer, from.offset, &to.buffer, to.offset, from.bytes);
                }
            }
        }
        drop(open_pass);
        encoder.finish()
    }
}
