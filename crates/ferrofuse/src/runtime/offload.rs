//! Arrays that a GPU keeps in the host's memory.

use ferrofuse_ir::Layout;

use super::queue::Storage;
use crate::graph::{GraphLock, Node, Op, Recipe};
use crate::{Array, HostBytes, Result};

impl Array {
    /// The same values on the same device, but in the host's memory, so that they take none of a GPU's.
    ///
    /// Ops take it like any array, and read it at the speed of the bus. A gather, and a product with a few chosen
    /// matrices, read only what they use. For any other kernel the array is prefetched whole into scratch memory, while the
    /// kernels before it run. The memory is pinned, so the system cannot page it out.
    ///
    /// It is the array itself inside a transform, and unless the device [can offload](crate::Device::can_offload).
    ///
    /// ```
    /// # use ferrofuse::Array;
    /// let table = Array::arange(6).reshape(&[3, 2]).offload();
    /// assert_eq!(table.take(&Array::from([2]), 0).to_vec::<i32>()?, [4, 5]);
    /// assert_eq!(table.is_offloaded(), table.device().can_offload());
    /// # Ok::<(), ferrofuse::Error>(())
    /// ```
    #[track_caller]
    pub fn offload(&self) -> Array {
        Array::op("offload", &[self], || {
            if !self.device().can_offload() || self.0.trace().is_some() || self.is_offloaded() {
                return Ok(self.clone());
            }
            let op = self.0.state.lock().recipe.as_ref().map(|recipe| recipe.op.clone());
            match op {
                Some(Op::Host(source)) => Array::primitive(Op::Offload(Some(source)), &[], self.shape(), self.dtype()),
                _ => Array::primitive(Op::Offload(None), &[self], self.shape(), self.dtype()),
            }
        })
    }

    /// Whether its values are, or will be, where [`Array::offload`] puts them.
    pub fn is_offloaded(&self) -> bool {
        let state = self.0.state.lock();
        let is_pending = matches!(state.recipe, Some(Recipe { op: Op::Offload(_), .. }));
        state.storage.as_ref().map_or(is_pending, |storage| storage.buffer.is_offloaded)
    }
}

impl GraphLock {
    /// The storage of an [`Op::Offload`], from bytes on the host or else from its input.
    pub(super) fn offload(&self, node: &Node, bytes: Option<HostBytes>, inputs: &[Array]) -> Result<Storage> {
        let (queue, layout) = (node.device.queue()?, Layout::contiguous(&node.shape));
        let buffer = queue.pool.allocate_on_host(&*queue.backend, layout.size() * node.dtype.size())?;
        if let Some(bytes) = bytes {
            queue.backend.write(&buffer.at(0), (*bytes).as_ref())?;
        } else {
            let source = self.stored_as(&inputs[0], &|storage| storage.fills_buffer(node.dtype))?;
            queue.backend.copy(&source.buffer.at(0), &buffer.at(0), buffer.bytes)?;
        }
        Ok(Storage { buffer, layout, fence: queue.backend.fence()? })
    }
}
