//! The checks that a back end makes on the memory that it is handed.

use crate::{BackendError, Binding, Launch, Param, Result};

impl Binding {
    /// Checks that `bytes` from this place lie inside the allocation. That is all that a read needs.
    pub fn check_size(&self, bytes: usize) -> Result<()> {
        let (offset, size) = (self.offset, self.memory.bytes);
        if offset > size || bytes > size - offset {
            return Err(BackendError::Failed(format!("{bytes} bytes at {offset} leave an allocation of {size} bytes")));
        }
        Ok(())
    }

    /// Checks that this place is aligned, and that `bytes` from it lie inside the allocation.
    pub fn check(&self, bytes: usize) -> Result<()> {
        let (offset, alignment) = (self.offset, Binding::ALIGNMENT);
        if !offset.is_multiple_of(alignment) {
            return Err(BackendError::Failed(format!("the offset {offset} is not a multiple of {alignment}")));
        }
        self.check_size(bytes)
    }
}

impl Launch {
    /// Checks the number, alignment and size of the bindings against the kernel's
    /// [bound parameters](crate::Kernel::bound_params), and the workspace against what the program asked for.
    pub fn check(&self, params: &[Param]) -> Result<()> {
        let (given, needed) = (self.bindings.len(), params.len());
        if given != needed {
            return Err(BackendError::Failed(format!("a launch has {given} bindings for {needed} parameters")));
        }
        for (id, (binding, param)) in self.bindings.iter().zip(params).enumerate() {
            binding.check(param.bytes()).map_err(|error| BackendError::Failed(format!("binding p{id}: {error}")))?;
        }
        match (&self.workspace, self.program.workspace) {
            (_, 0) => Ok(()),
            (Some(workspace), bytes) => workspace.check(bytes),
            (None, bytes) => Err(BackendError::Failed(format!("a launch lacks its workspace of {bytes} bytes"))),
        }
    }
}
