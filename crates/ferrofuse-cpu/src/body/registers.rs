//! Gives registers their places, so that few are in use at a time and they stay in the L1 cache.

use ferrofuse_ir::DType;
use smallvec::SmallVec;

use super::machine::{CHUNK, Slot, Step};

/// The last use of a register that is never given up.
const KEPT: usize = usize::MAX;

pub(super) struct Registers {
    all: Vec<Register>,
}

#[derive(Clone, Copy, Default)]
struct Register {
    last_use: usize,
    place: Option<u32>,
}

impl Registers {
    /// Number 0 stands for an unused operand.
    pub fn with_capacity(count: usize) -> Registers {
        let mut all = Vec::with_capacity(count + 1);
        all.push(Register { last_use: KEPT, place: Some(0) });
        Registers { all }
    }

    /// A new register. Only wide ones are ever reused.
    pub fn add(&mut self, dtype: DType, wide: bool) -> Slot {
        self.all.push(Register { last_use: if wide { 0 } else { KEPT }, place: None });
        let lane_bytes = dtype.size().max(4) as u16;
        Slot { place: self.all.len() as u32 - 1, stride: if wide { lane_bytes * CHUNK as u16 } else { 0 }, lane_bytes }
    }

    /// Notes that the step with this number reads a register.
    pub fn read(&mut self, slot: Slot, step: usize) {
        let last_use = &mut self.all[slot.place as usize].last_use;
        *last_use = step.max(*last_use);
    }

    /// Keeps a register for itself, because a loop reads it again and again.
    pub fn keep(&mut self, slot: Slot) {
        self.read(slot, KEPT);
    }

    /// Places the registers of steps from byte `end` on, and returns the new end. A result may replace its operand.
    pub fn place(&mut self, steps: &mut [Step], width: usize, mut end: usize) -> usize {
        let mut free: [SmallVec<[u32; 8]>; 2] = Default::default();
        let kind = |slot: Slot| usize::from(slot.lane_bytes == 8);
        for (number, step) in steps.iter_mut().enumerate() {
            for arg in &mut step.args {
                let register = &mut self.all[arg.place as usize];
                arg.place = register.place.unwrap_or_default();
                if register.last_use == number {
                    register.last_use = KEPT;
                    free[kind(*arg)].push(arg.place);
                }
            }
            let out = step.out;
            step.out.place = *self.all[out.place as usize].place.get_or_insert_with(|| {
                out.is_wide().then(|| free[kind(out)].pop()).flatten().unwrap_or_else(|| {
                    end += out.bytes(width);
                    (end - out.bytes(width)) as u32
                })
            });
        }
        end
    }

    /// Turns the number of a register that has been placed into its place.
    pub fn locate(&self, slot: &mut Slot) {
        slot.place = self.all[slot.place as usize].place.unwrap_or_default();
    }
}
