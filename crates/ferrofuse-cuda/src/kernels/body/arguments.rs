//! The struct of values that generated code takes in place of writing them into its source.

use ferrofuse_ir::{Param, ParamId, Scalar};

use crate::plan::{Arg, Place};

/// The fields of `Args`. Each method adds one, and gives the expression for it.
pub struct Arguments<'a> {
    pub params: &'a [Param],
    /// The local parameter that lies at `shared_input()`.
    shared: Option<ParamId>,
    fields: String,
    values: Vec<Arg>,
}

impl<'a> Arguments<'a> {
    pub fn new(params: &'a [Param]) -> Self {
        Arguments { params, shared: None, fields: String::new(), values: Vec::new() }
    }

    /// Puts a local parameter in shared memory.
    pub fn share(&mut self, param: ParamId) {
        self.shared = Some(param);
    }

    pub fn add(&mut self, c_type: &str, value: Arg) -> String {
        let name = format!("x{}", self.values.len());
        self.name(&name, c_type, value);
        format!("a.{name}")
    }

    /// Adds a field that handwritten code knows by name.
    pub fn name(&mut self, name: &str, c_type: &str, value: Arg) {
        self.fields += &format!("    alignas(8) {c_type} {name};\n");
        self.values.push(value);
    }

    pub fn int(&mut self, c_type: &str, value: impl TryInto<i64>) -> String {
        self.add(c_type, Arg::int(value))
    }

    pub fn scalar(&mut self, value: Scalar) -> String {
        self.add(value.dtype().name(), Arg::Bits(value.bits()))
    }

    /// A pointer to an element of a parameter.
    pub fn pointer(&mut self, param: ParamId, element: i64) -> String {
        if self.shared == Some(param) {
            return format!("(shared_input() + {})", self.int("i32", element));
        }
        let dtype = self.params[param].dtype;
        self.add(&format!("{dtype}*"), Place::Param(param, element * dtype.size() as i64).into())
    }

    /// The call that divides the variable `rest` by `size`, and gives the remainder.
    pub fn divmod(&mut self, rest: &str, c_type: &str, size: usize) -> String {
        format!("divmod({rest}, {}, {})", self.int(c_type, size), self.add("u64", Arg::Bits(reciprocal(size))))
    }

    /// The declaration of `Args`, and its value.
    pub fn finish(self) -> (String, Arg) {
        (format!("struct Args {{\n{}}};\n", self.fields), Arg::Struct(self.values))
    }
}

/// The multiplier and the shift with which `divmod` divides numbers below 2³¹ by `size`.
fn reciprocal(size: usize) -> u64 {
    let (size, shift) = (size as u128, size.next_power_of_two().ilog2());
    let multiplier = (((1 << shift) - size) << 32) / size + 1;
    u64::from(shift) << 32 | multiplier as u64
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_reciprocal_divides_exactly() {
        for size in [1, 2, 3, 7, 72, 576, 4096, 50_257, (1 << 30) - 1, 1 << 30] {
            let reciprocal = super::reciprocal(size as usize);
            for whole in [0, 1, size - 1, size, size + 1, 1_000_000_007, (1 << 31) - 1u64] {
                let high = (whole * (reciprocal & 0xffff_ffff)) >> 32;
                assert_eq!((high + whole) >> (reciprocal >> 32), whole / size, "{whole} / {size}");
            }
        }
    }
}
