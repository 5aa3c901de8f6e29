//! The CPU back end against the interpreter, with each instruction set.
//!
//! The sets that a processor of this architecture may lack are ignored by default: `--include-ignored` asks for them.

mod accuracy;
mod large;
mod launch;

/// A module that runs the conformance suite on the back end that `$opened` gives.
macro_rules! suite {
    ($(#[$attribute:meta])* $name:ident: $opened:expr) => {
        mod $name {
            fn open() -> std::sync::Arc<dyn ferrofuse_ir::Backend> {
                $opened.unwrap()
            }

            ferrofuse_ir::conformance_tests!($(#[$attribute])* open);
        }
    };
}

suite!(widest: ferrofuse_cpu::open());
suite!(scalar: ferrofuse_cpu::open_with(ferrofuse_cpu::InstructionSet::Scalar));
#[cfg(target_arch = "x86_64")]
suite!(#[ignore = "needs AVX2"] avx2: ferrofuse_cpu::open_with(ferrofuse_cpu::InstructionSet::Avx2));
