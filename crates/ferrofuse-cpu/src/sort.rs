//! Argsort of rows. Each element becomes an integer key, with its position to break ties.

use ferrofuse_ir::{DType, Kind, Param, Scalar, Sort};

use crate::memory::Address;
use crate::pool::{self, Cost};
use crate::routine::Routine;
use crate::view::View;

pub(crate) struct SortRoutine {
    op: Sort,
    dtype: DType,
    /// The bits of infinity, for a float type.
    infinity: u64,
}

impl SortRoutine {
    pub fn new(op: &Sort, params: &[Param]) -> SortRoutine {
        let dtype = params[op.input.param].dtype;
        SortRoutine { op: op.clone(), dtype, infinity: Scalar::from_f64(dtype, f64::INFINITY).bits() }
    }

    /// An integer of the element's size that sorts as the element does.
    #[inline(always)]
    unsafe fn key(&self, element: Address) -> u64 {
        // SAFETY: the caller vouches for an element of this type.
        let bits = unsafe {
            match self.dtype.size() {
                1 => u64::from(*element.at::<u8>(0)),
                2 => u64::from(*element.at::<u16>(0)),
                4 => u64::from(*element.at::<u32>(0)),
                _ => *element.at(0),
            }
        };
        let sign = 1 << (8 * self.dtype.size() - 1);
        let magnitude = bits & !sign;
        match Kind::of(self.dtype) {
            Kind::Bool | Kind::Unsigned => bits,
            Kind::Signed => bits ^ sign,
            Kind::Float if magnitude > self.infinity => sign | (sign - 1),
            Kind::Float if bits & sign == 0 => sign + magnitude,
            Kind::Float => sign - magnitude,
        }
    }
}

impl Routine for SortRoutine {
    fn cost(&self) -> Cost {
        self.op.input.layout.size().saturating_mul(12)
    }

    unsafe fn run(&self, params: &[Address]) {
        let input = View::<2>::new(&self.op.input, params, self.dtype.size());
        let [rows, length] = input.dims;
        pool::for_each(rows, self.cost(), &|row| {
            // SAFETY: the row is in the input.
            let key = |i: usize| unsafe { self.key(input.at([row, i])) };
            // SAFETY: this row of the result belongs to this task.
            let order = unsafe {
                std::slice::from_raw_parts_mut(params[self.op.order].at::<u32>((row * length) as i64), length)
            };
            if self.dtype.size() == 8 {
                // Signed, so that the code of this sort is shared with that of the products in `matmul`.
                let mut keys: Vec<(i64, usize)> = (0..length).map(|i| (key(i) as i64 ^ i64::MIN, i)).collect();
                keys.sort_unstable();
                order.iter_mut().zip(&keys).for_each(|(to, &(_, position))| *to = position as u32);
            } else {
                let mut keys: Vec<u64> = (0..length).map(|i| key(i) << 32 | i as u64).collect();
                keys.sort_unstable();
                order.iter_mut().zip(&keys).for_each(|(to, &key)| *to = key as u32);
            }
        });
    }
}
