//! The interpreter as a back end.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Buffer;
use crate::{
    Backend, BackendError, Binding, Capabilities, DType, Fence, FusedRows, Handle, Kernel, Launch, Memory, Program,
    Result,
};

/// What fresh memory holds: NaN in every float type, so that reading it by mistake shows.
pub(super) const POISON: u8 = 0xFF;

/// A back end that runs each kernel at once, by its definition. It is slow, and the reference for all the others.
#[derive(Clone, Debug)]
pub struct Interpreter {
    capabilities: Capabilities,
}

struct Allocation(Mutex<Vec<u8>>);

impl Interpreter {
    /// An interpreter for every element type.
    pub fn new() -> Interpreter {
        let capabilities = Capabilities {
            description: "the reference interpreter".into(),
            dtypes: DType::ALL.to_vec(),
            memory_bytes: None,
            // It stands in for a GPU in tests.
            is_accelerator: true,
            can_offload: true,
            max_allocation: u32::MAX as usize / Binding::ALIGNMENT * Binding::ALIGNMENT,
            max_params: 16,
            fused_rows: FusedRows {
                dense: 8,
                transposed: 8,
                packed: 8,
                routed: 64,
                tiled: usize::MAX,
                convolution: usize::MAX,
            },
            max_prologue_elements: 1 << 15,
            merges_products: true,
            max_packed_rows: |_| usize::MAX,
        };
        Interpreter { capabilities }
    }
}

impl Default for Interpreter {
    fn default() -> Interpreter {
        Interpreter::new()
    }
}

/// Works on `len` bytes of an allocation.
fn with_bytes<T>(binding: &Binding, len: usize, work: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
    binding.check_size(len)?;
    let mut bytes = binding.memory.handle.get::<Allocation>()?.0.lock();
    Ok(work(&mut bytes[binding.offset..][..len]))
}

impl Backend for Interpreter {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn free_bytes(&self) -> Option<u64> {
        None
    }

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        let mut contents = Vec::new();
        if bytes > self.capabilities.max_allocation || contents.try_reserve_exact(bytes).is_err() {
            return Err(BackendError::OutOfMemory(bytes));
        }
        contents.resize(bytes, POISON);
        Ok(Memory { handle: Handle::new(Allocation(Mutex::new(contents))), bytes })
    }

    fn write(&self, to: &Binding, bytes: &[u8]) -> Result<()> {
        to.check(bytes.len())?;
        with_bytes(to, bytes.len(), |target| target.copy_from_slice(bytes))
    }

    fn read(&self, from: &Binding, _after: &Fence, into: &mut [u8]) -> Result<()> {
        with_bytes(from, into.len(), |source| into.copy_from_slice(source))
    }

    fn copy(&self, from: &Binding, to: &Binding, bytes: usize) -> Result<()> {
        from.check(bytes)?;
        self.write(to, &with_bytes(from, bytes, |source| source.to_vec())?)
    }

    fn compile(&self, kernels: &[&Kernel]) -> Result<Vec<Program>> {
        let compile = |&kernel: &&Kernel| {
            kernel.verify()?;
            Ok(Program { handle: Handle::new(kernel.clone()), workspace: 0, device_launches: 1, source: None })
        };
        kernels.iter().map(compile).collect()
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        let kernel = launch.program.handle.get::<Kernel>()?;
        launch.check(kernel.bound_params())?;
        let mut buffers = Vec::new();
        for (binding, param) in launch.bindings.iter().zip(&kernel.params) {
            buffers.push(Buffer { dtype: param.dtype, bytes: with_bytes(binding, param.bytes(), |b| b.to_vec())? });
        }
        super::run(kernel, &mut buffers);
        let written = kernel.anchor.writes();
        let mut outputs = launch.bindings.iter().zip(&buffers).enumerate().filter(|(id, _)| written.contains(id));
        outputs.try_for_each(|(_, (binding, buffer))| self.write(binding, &buffer.bytes))
    }

    fn fence(&self) -> Result<Fence> {
        Ok(Fence(Handle::new(())))
    }

    fn wait(&self, _fence: &Fence) -> Result<()> {
        Ok(())
    }

    fn stream(&self) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(self.clone()))
    }
}
