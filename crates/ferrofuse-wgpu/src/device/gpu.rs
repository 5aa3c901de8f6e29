//! A wgpu device whose errors, and whose loss, come back as values and never as panics.

use std::sync::{Arc, OnceLock};

use ferrofuse_ir::{BackendError, Result};
use wgpu::{BufferUsages, ErrorFilter};

/// The number of a submission. 0 stands before the first.
pub(super) type Submission = u64;

/// A device, its queue, and the first failure that either has reported.
pub(super) struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    failure: Arc<OnceLock<String>>,
}

impl Gpu {
    /// Opens an adapter with all of its limits and these optional features.
    pub fn open(adapter: &wgpu::Adapter, name: &str, features: wgpu::Features) -> Result<Gpu> {
        let request = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: adapter.limits(),
            // SAFETY: the one experimental feature is cooperative matrices, which the matmul kernel loads and stores
            // within fixed workgroup arrays, in uniform control flow.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(adapter.request_device(&request))
            .map_err(|error| BackendError::Unusable(format!("{name} cannot be opened: {error}")))?;

        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (Arc::clone(&failure), Arc::clone(&failure));
        device.on_uncaptured_error(Arc::new(move |error| _ = on_error.set(format!("the GPU failed: {error}"))));
        device.set_device_lost_callback(move |reason, detail| _ = on_loss.set(lost(&format!("{reason:?} {detail}"))));
        Ok(Gpu { device, queue, failure })
    }

    /// Fails from the first failure on, because later results may depend on the work that was lost.
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |message| Err(BackendError::Failed(message.clone())))
    }

    /// Creates objects. If wgpu refuses, the error is `refused`'s and the device goes on working.
    pub fn attempt<T>(
        &self,
        create: impl FnOnce(&wgpu::Device) -> T,
        refused: impl FnOnce(wgpu::Error) -> BackendError,
    ) -> Result<T> {
        let filters = [ErrorFilter::Validation, ErrorFilter::OutOfMemory, ErrorFilter::Internal];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let created = create(&self.device);
        let errors: Vec<_> = scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        self.check()?;
        errors.into_iter().next().map_or(Ok(created), |error| Err(refused(error)))
    }

    /// A new buffer.
    pub fn buffer(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let request = wgpu::BufferDescriptor { label: None, size: bytes as u64, usage, mapped_at_creation: false };
        self.attempt(|device| device.create_buffer(&request), |_| BackendError::OutOfMemory(bytes))
    }

    /// Starts the queued writes and then these commands.
    pub fn submit(&self, commands: Option<wgpu::CommandBuffer>) -> Result<Submission> {
        let commands = commands.and_then(|commands| commands.as_core());
        let submission = self.queue.as_core().and_then(|queue| queue.submit(commands.as_slice()));
        self.check()?;
        submission.ok_or_else(|| self.lose("it took no more work"))
    }

    /// Blocks until a submission is done. This goes to wgpu's core, as `wgpu::Device::poll` panics on a lost device.
    pub fn wait(&self, submission: Submission) -> Result<()> {
        let until = wgpu::wgt::PollType::Wait { submission_index: Some(submission), timeout: None };
        match self.device.as_core().map(|device| device.poll(until)) {
            Some(Err(error)) => Err(self.lose(&error.to_string())),
            _ => self.check(),
        }
    }

    /// Records that the device is gone, and gives the error for that.
    pub fn lose(&self, cause: &str) -> BackendError {
        BackendError::Failed(self.failure.get_or_init(|| lost(cause)).clone())
    }
}

fn lost(cause: &str) -> String {
    format!("the GPU was lost ({}), and its arrays with it; start the program again", cause.trim())
}
