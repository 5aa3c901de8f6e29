//! The registers of the bytecode, which live in a task's scratch memory.

use crate::memory::Address;

/// Registers are whole chunks of this many lanes. Lanes past the end of a block hold anything.
pub(super) const CHUNK: usize = 16;

/// A *wide* register has a lane for each point of the block. A *uniform* one is a single chunk of equal lanes.
#[derive(Clone, Copy, Default)]
pub(super) struct Register {
    /// Bytes from the start of the registers. Before allocation, the number of a virtual register, from 1 up.
    pub offset: u32,
    /// The bytes from one chunk to the next: 0 unless the register is wide.
    pub stride: u16,
    pub lane_bytes: u16,
}

impl Register {
    #[inline(always)]
    pub fn is_wide(self) -> bool {
        self.stride != 0
    }

    /// Its size, for blocks of up to `width` points. An extra chunk takes overruns, and staggers registers in the
    /// cache.
    pub fn bytes(self, width: usize) -> usize {
        usize::from(self.lane_bytes) * CHUNK + usize::from(self.stride) * width.div_ceil(CHUNK)
    }

    /// Its first lane, given the start of all registers.
    #[inline(always)]
    pub fn address(self, registers: Address) -> Address {
        Address(registers.0.wrapping_add(self.offset as usize))
    }
}
