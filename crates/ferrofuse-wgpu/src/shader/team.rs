//! Functions with which a team of threads combines one value from each.

use std::ops::Range;

use ferrofuse_ir::{DType, ReduceOp};

use super::Shader;
use super::scalar::{operation, register};

/// The most values that a thread takes from workgroup memory between two barriers.
const RADIX: usize = 16;

/// What a team combines.
#[derive(Clone, Copy)]
pub(crate) enum Combine {
    /// Elements, by a reduction of the IR.
    Elements(ReduceOp, DType),
    /// `vec4<f32>`s, by their sum.
    Sums,
}

impl Shader<'_> {
    /// Declares `name(thread, value)`, which gives each thread the same combination of its team's values.
    ///
    /// A team is `distances.end / distances.start` threads that lie `distances.start` apart; both are powers of two.
    /// All threads of the workgroup must call it together.
    pub fn team_function(&mut self, name: &str, combine: Combine, distances: Range<usize>) {
        let (kind, scratch, lanes) = match combine {
            Combine::Sums => ("vec4<f32>", "scratch_sums".into(), self.target.lanes),
            // No subgroup shuffles bools, and NVIDIA's driver loses those that threads write to workgroup memory.
            Combine::Elements(op, DType::Bool) => {
                self.team_function(&format!("{name}_words"), Combine::Elements(op, DType::U32), distances);
                let signature = format!("{name}(thread: u32, own: bool) -> bool");
                return self.function(&signature, &format!("{name}_words(thread, u32(own)) != 0u"));
            }
            Combine::Elements(_, dtype) => {
                // Not every subgroup can shuffle 64-bit values.
                let kind = register(dtype);
                (kind.name(), format!("scratch_{kind}"), if kind.size() == 4 { self.target.lanes } else { 1 })
            }
        };
        let take = |other: String| match combine {
            Combine::Sums => format!("value += {other};\n"),
            Combine::Elements(op, dtype) => format!("value = {}(value, {other});\n", operation(op.binary(), dtype)),
        };

        let mut code = format!("fn {name}(thread: u32, own: {kind}) -> {kind} {{\nvar value = own;\n");
        let mut distance = distances.start;
        while distance < distances.end.min(lanes) {
            code += &take(format!("subgroupShuffleXor(value, {distance}u)"));
            distance *= 2;
        }
        while distance < distances.end {
            let count = (distances.end / distance).min(RADIX);
            let member = |index| format!("{scratch}[(thread & ~{}u) + {}u]", (count - 1) * distance, index * distance);
            code += &format!("{scratch}[thread] = value;\nworkgroupBarrier();\nvalue = {};\n", member(0));
            code.extend((1..count).map(|index| take(member(index))));
            code += "workgroupBarrier();\n";
            distance *= count;
            self.declare_once(&format!("var<workgroup> {scratch}: array<{kind}, THREADS>;\n"));
        }
        self.declare(&(code + "return value;\n}\n"));
    }
}
