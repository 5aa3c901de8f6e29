//! Register allocation: reuses the memory of dead registers, so that the live ones stay in the L1 cache.

use ferrofuse_ir::DType;

use super::register::{CHUNK, Register};
use super::step::Step;

/// The last use of a register that is never freed.
const KEPT: usize = usize::MAX;

pub(super) struct Allocator {
    all: Vec<VirtualRegister>,
}

struct VirtualRegister {
    last_use: usize,
    offset: Option<u32>,
}

impl Allocator {
    /// Number 0 stands for an unused operand.
    pub fn with_capacity(count: usize) -> Allocator {
        let mut all = Vec::with_capacity(count + 1);
        all.push(VirtualRegister { last_use: KEPT, offset: Some(0) });
        Allocator { all }
    }

    /// A new register. Only wide ones are ever reused.
    pub fn add(&mut self, dtype: DType, wide: bool) -> Register {
        self.all.push(VirtualRegister { last_use: if wide { 0 } else { KEPT }, offset: None });
        let lane_bytes = dtype.size().max(4) as u16;
        Register {
            offset: self.all.len() as u32 - 1,
            stride: if wide { lane_bytes * CHUNK as u16 } else { 0 },
            lane_bytes,
        }
    }

    /// Notes that the step with this number reads a register.
    pub fn read(&mut self, register: Register, step: usize) {
        let last_use = &mut self.all[register.offset as usize].last_use;
        *last_use = step.max(*last_use);
    }

    /// Never frees a register, because a loop reads it repeatedly.
    pub fn keep(&mut self, register: Register) {
        self.read(register, KEPT);
    }

    /// Allocates the registers of steps from byte `end` on, and returns the new end. A result may overwrite its
    /// operand.
    pub fn allocate(&mut self, steps: &mut [Step], width: usize, mut end: usize) -> usize {
        // The free wide registers, with lanes of four bytes and of eight.
        let mut free: [Vec<u32>; 2] = Default::default();
        let kind = |register: Register| usize::from(register.lane_bytes == 8);
        for (number, step) in steps.iter_mut().enumerate() {
            for arg in &mut step.args {
                let register = &mut self.all[arg.offset as usize];
                arg.offset = register.offset.unwrap_or_default();
                if register.last_use == number {
                    register.last_use = KEPT;
                    free[kind(*arg)].push(arg.offset);
                }
            }
            let out = step.out;
            let offset = &mut self.all[out.offset as usize].offset;
            if offset.is_none() && out.is_wide() {
                *offset = free[kind(out)].pop();
            }
            if offset.is_none() {
                *offset = Some(end as u32);
                end += out.bytes(width);
            }
            self.resolve(&mut step.out);
        }
        end
    }

    /// Replaces the number of a virtual register that has been allocated by its offset.
    pub fn resolve(&self, register: &mut Register) {
        register.offset = self.all[register.offset as usize].offset.unwrap_or_default();
    }
}
