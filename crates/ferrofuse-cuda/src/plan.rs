//! What a kernel becomes on a card: a list of device launches, made with no device at hand.

use ferrofuse_ir::{Binding, DType, ParamId, Tensor};

/// The facts about a card that planning goes by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The code path: 75, 80 or 90 (which is sm_90a). Source sees it as `ARCH`, and never tests `__CUDA_ARCH__`.
    pub arch: u32,
    /// The number of multiprocessors.
    pub multiprocessors: usize,
    /// The most shared memory of one block, static and dynamic together.
    pub shared_bytes: usize,
}

/// The launches of one kernel, in order, and the scratch memory that they share.
#[derive(Debug, Default)]
pub struct Plan {
    /// The launches.
    pub steps: Vec<Step>,
    /// The bytes of the workspace.
    pub workspace: usize,
}

/// One launch.
#[derive(Debug)]
pub enum Step {
    /// A kernel of our own.
    Dispatch(Dispatch),
}

/// A launch of a kernel of our own. On the sm_90a path it may start before the launch ahead of it has ended: see
/// `await_inputs` in the prelude.
#[derive(Debug)]
pub struct Dispatch {
    /// The text that follows the prelude. Machine code is cached by it.
    pub source: String,
    /// The name of the `extern "C"` function.
    pub entry: &'static str,
    /// Blocks along each axis.
    pub grid: [usize; 3],
    /// Threads in a block.
    pub threads: usize,
    /// Bytes of dynamic shared memory.
    pub shared_bytes: usize,
    /// The function's arguments.
    pub args: Vec<Arg>,
}

/// An address that is known at launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// A bound parameter, and bytes from its start.
    Param(ParamId, i64),
    /// Bytes from the start of the workspace.
    Workspace(usize),
    /// [`Plan::COUNTERS`] words that are zero when a launch starts, and that it must leave zero.
    Counters,
}

/// An argument of a kernel.
#[derive(Clone, Debug)]
pub enum Arg {
    /// A pointer.
    Pointer(Place),
    /// The bits of a value of at most eight bytes, in the low bytes of a word.
    Bits(u64),
    /// A `const __grid_constant__ TensorMap`.
    TensorMap(Box<TensorMap>),
}

/// A tiled tensor map for the bulk copy engine, encoded at launch. Reads outside the tensor give zeros.
#[derive(Clone, Debug)]
pub struct TensorMap {
    /// The first element, aligned to 16 bytes.
    pub base: Place,
    /// The type of the elements.
    pub dtype: DType,
    /// Up to five sizes, the innermost first.
    pub dims: Vec<u64>,
    /// The step in bytes, a multiple of 16, of each axis but the innermost.
    pub strides: Vec<u64>,
    /// The size of a tile along each axis.
    pub tile: Vec<u32>,
    /// The span of the swizzle in bytes: 0, 32, 64 or 128.
    pub swizzle: u32,
}

impl Plan {
    /// The number of 32-bit words at [`Place::Counters`].
    pub const COUNTERS: usize = 1 << 14;

    /// Appends a launch.
    pub fn dispatch(&mut self, dispatch: Dispatch) {
        self.steps.push(Step::Dispatch(dispatch));
    }

    /// Sets aside a part of the workspace, aligned like a binding.
    pub fn scratch(&mut self, bytes: usize) -> Place {
        let start = self.workspace;
        self.workspace += bytes.next_multiple_of(Binding::ALIGNMENT);
        Place::Workspace(start)
    }
}

impl Place {
    /// The first element of a tensor whose parameter has the type `dtype`.
    pub fn of(tensor: &Tensor, dtype: DType) -> Place {
        Place::Param(tensor.param, tensor.layout.offset * dtype.size() as i64)
    }
}

impl Arg {
    /// An integer of any width that holds the value.
    pub fn int(value: impl TryInto<i64>) -> Arg {
        Arg::Bits(value.try_into().unwrap_or(i64::MAX) as u64)
    }

    /// A `float`.
    pub fn float(value: f32) -> Arg {
        Arg::Bits(value.to_bits().into())
    }

    /// A null pointer.
    pub const NULL: Arg = Arg::Bits(0);
}

impl From<Place> for Arg {
    fn from(place: Place) -> Arg {
        Arg::Pointer(place)
    }
}

/// A `#define` line for each name and value.
pub fn defines(values: &[(&str, &dyn std::fmt::Display)]) -> String {
    values.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect()
}
