//! What a kernel becomes on a card: a list of launches. Planning needs no device.

use ferrofuse_ir::{Binding, DType, Param, ParamId, Tensor};

/// The facts about a card that planning depends on.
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
pub struct LaunchPlan {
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
    /// A product by cuBLASLt.
    Gemm(Gemm),
}

/// A batch of products of column-major matrices.
#[derive(Debug)]
pub struct Gemm {
    /// The type of all three operands.
    pub dtype: DType,
    /// The number of products.
    pub batch: usize,
    /// The left factor, the right factor and the result.
    pub operands: [Operand; 3],
}

/// The matrices of one side of a [`Gemm`].
#[derive(Debug)]
pub struct Operand {
    /// The first element.
    pub place: Place,
    /// The rows and columns as they are stored.
    pub stored: [usize; 2],
    /// Whether the product takes the transpose of what is stored.
    pub transposed: bool,
    /// Elements from one column to the next.
    pub pitch: i64,
    /// Elements from one matrix to the next.
    pub batch_stride: i64,
}

/// A launch of a kernel of our own. On the sm_90a path it is a programmatic dependent launch (PDL), which may start
/// before the previous one has ended: see `pdl_wait` in the prelude.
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
    /// A parameter, and bytes from its start.
    Param(ParamId, i64),
    /// Bytes from the start of the workspace.
    Workspace(usize),
    /// [`LaunchPlan::COUNTERS`] words that are zero when a launch starts, and that it must leave zero.
    Counters,
}

/// An argument of a kernel.
#[derive(Clone, Debug)]
pub enum Arg {
    /// A pointer.
    Pointer(Place),
    /// The bits of a value of at most eight bytes, in the low bytes of a word.
    Bits(u64),
    /// How much to prefetch of a parameter: this, or 0 if it is offloaded to the host, whose bytes would cross the bus
    /// twice.
    Prefetch(ParamId, usize),
    /// Whether the launch is in a recording that writes none of these parameters, so that it may read them before
    /// `pdl_wait`.
    AreConstant(Vec<ParamId>),
    /// A `const __grid_constant__ TensorMap`.
    TensorMap(Box<TensorMap>),
    /// A struct of pointers and scalars, each aligned to eight bytes.
    Struct(Vec<Arg>),
}

/// A tiled tensor map for the Tensor Memory Accelerator (TMA), encoded at launch. Reads outside the tensor give zeros.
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
    /// The size of a box along each axis.
    pub tile: Vec<u32>,
    /// The span of the swizzle in bytes: 0, 32, 64 or 128.
    pub swizzle: u32,
}

impl Target {
    /// A card that has the least shared memory of those that take this code path.
    pub fn typical(arch: u32) -> Target {
        let (multiprocessors, kibibytes) = match arch {
            90.. => (132, 227),
            80.. => (82, 99),
            _ => (40, 64),
        };
        Target { arch, multiprocessors, shared_bytes: kibibytes << 10 }
    }
}

impl Operand {
    /// The largest power of two, up to a binding's alignment, that divides the address of every column.
    pub fn alignment(&self, dtype: DType) -> u32 {
        let start = match self.place {
            Place::Param(_, offset) => offset,
            Place::Workspace(offset) => offset as i64,
            Place::Counters => 0,
        };
        let steps = (self.pitch | self.batch_stride) * dtype.size() as i64;
        1 << (start | steps | Binding::ALIGNMENT as i64).trailing_zeros()
    }
}

impl LaunchPlan {
    /// The number of 32-bit words at [`Place::Counters`].
    pub const COUNTERS: usize = 1 << 14;

    /// Appends a launch.
    pub fn dispatch(&mut self, dispatch: Dispatch) {
        self.steps.push(Step::Dispatch(dispatch));
    }

    /// The source of each of our own launches.
    pub fn sources(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().filter_map(|step| match step {
            Step::Dispatch(dispatch) => Some(dispatch.source.as_str()),
            Step::Gemm(_) => None,
        })
    }

    /// Sets aside a part of the workspace, aligned like a binding.
    pub fn scratch(&mut self, bytes: usize) -> Place {
        let start = self.workspace;
        self.workspace += bytes.next_multiple_of(Binding::ALIGNMENT);
        Place::Workspace(start)
    }

    /// Gives each local parameter that a launch names a part of the workspace.
    pub fn place_locals(&mut self, params: &[Param]) {
        let mut starts = vec![None; params.len()];
        let workspace = &mut self.workspace;
        let mut relocate = |place: &mut Place| {
            if let Place::Param(param, offset) = *place
                && params[param].local
            {
                let end = *workspace + params[param].bytes().next_multiple_of(Binding::ALIGNMENT);
                let start = *starts[param].get_or_insert_with(|| std::mem::replace(workspace, end));
                *place = Place::Workspace(start.wrapping_add_signed(offset as isize));
            }
        };
        for step in &mut self.steps {
            match step {
                Step::Dispatch(dispatch) => dispatch.args.iter_mut().for_each(|arg| arg.for_each_place(&mut relocate)),
                Step::Gemm(gemm) => gemm.operands.iter_mut().for_each(|operand| relocate(&mut operand.place)),
            }
        }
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

    /// A null pointer.
    pub const NULL: Arg = Arg::Bits(0);

    fn for_each_place(&mut self, visit: &mut impl FnMut(&mut Place)) {
        match self {
            Arg::Pointer(place) => visit(place),
            Arg::TensorMap(map) => visit(&mut map.base),
            Arg::Struct(fields) => fields.iter_mut().for_each(|field| field.for_each_place(visit)),
            Arg::Bits(_) | Arg::Prefetch(..) | Arg::AreConstant(_) => {}
        }
    }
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
