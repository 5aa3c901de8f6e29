//! The node behind an array, and the ways to make one.

use std::panic::Location;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use ferrofuse_ir::{Dims, Scalar};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Op, Origin, Trace};
use crate::complex::{self, Pairs};
use crate::error::ensure;
use crate::runtime::Storage;
use crate::{Array, DType, Device, Error, Result, shape};

pub(crate) type Inputs = SmallVec<[Array; 2]>;

/// What all clones of an array share.
pub(crate) struct Node {
    /// Rises in the order in which nodes are made.
    pub id: u64,
    pub shape: Dims,
    pub dtype: DType,
    pub device: Device,
    /// Set if the op that made this failed. Such a node has neither a recipe nor a value.
    pub error: Option<Error>,
    /// The outermost trace that was active, and that an input belonged to, when this was made.
    trace: Option<Trace>,
    pub origin: Origin,
    /// The results of an op that has several. Such a node never has a value itself.
    pub results: OnceLock<Box<[OneResult]>>,
    /// What a complex array stands for. Such a node has neither a recipe nor a value.
    pub pairs: Option<Box<Pairs>>,
    /// Where the latest walk to reach this node listed it.
    pub(super) place: AtomicUsize,
    pub state: Mutex<State>,
}

/// One of the results of a node with several: an [`Op::Output`], if anyone still holds it.
pub(crate) struct OneResult {
    pub shape: Dims,
    pub dtype: DType,
    pub node: Weak<Node>,
}

/// The part of a node that evaluation changes, under the [`GraphLock`](super::GraphLock).
#[derive(Default)]
pub(crate) struct State {
    /// How to compute the value. It is dropped once the value is there and no trace needs it.
    pub recipe: Option<Recipe>,
    pub storage: Option<Box<Storage>>,
    /// Whether an evaluation computed this inside a kernel without storing it, although somebody held it.
    pub passed_over: bool,
}

#[derive(Clone)]
pub(crate) struct Recipe {
    pub op: Op,
    pub inputs: Inputs,
}

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

impl Node {
    pub fn next_id() -> u64 {
        NEXT_ID.fetch_add(1, Ordering::Relaxed)
    }

    #[inline]
    fn new(shape: &[usize], dtype: DType, device: Device, recipe: Option<Recipe>, trace: Option<Trace>) -> Node {
        Node {
            id: Node::next_id(),
            shape: Dims::from_slice(shape),
            dtype,
            device,
            error: None,
            trace,
            origin: Origin::current(),
            results: OnceLock::new(),
            pairs: None,
            place: AtomicUsize::new(0),
            state: Mutex::new(State { recipe, ..State::default() }),
        }
    }

    /// The active trace that this node belongs to.
    pub fn trace(&self) -> Option<&Trace> {
        self.trace.as_ref().filter(|trace| trace.is_active())
    }

    /// Gives the node its value, and lets go of its inputs unless a trace needs them.
    pub fn fill(&self, storage: Storage) {
        self.state.lock().storage = Some(Box::new(storage));
        self.forget_finished_trace();
    }

    /// Lets go of the inputs of a node that has its value, if no trace needs them any more.
    pub fn forget_finished_trace(&self) {
        if self.trace().is_none() {
            self.state.lock().recipe = None;
        }
    }

    pub fn storage(&self) -> Option<Storage> {
        self.state.lock().storage.as_deref().cloned()
    }
}

/// Frees a chain of any length without recursion.
impl Drop for Node {
    fn drop(&mut self) {
        let Some(Recipe { inputs: mut pending, .. }) = self.state.get_mut().recipe.take() else { return };
        while let Some(input) = pending.pop() {
            if let Some(Recipe { inputs, .. }) =
                Arc::into_inner(input.0).and_then(|mut node| node.state.get_mut().recipe.take())
            {
                inputs.into_iter().for_each(|input| pending.push(input));
            }
        }
    }
}

impl Array {
    /// Runs the body of an op, a layer or a loss, with the first input's device as the current one.
    ///
    /// An input that has failed comes back as it is, and any other array that had failed before keeps its error. A
    /// failure in `build`, or in an op that it calls, is reported as this op's, at the caller's line.
    ///
    /// ```
    /// # use ferrofuse::{Array, DType};
    /// #[track_caller]
    /// fn gram(x: &Array, y: &Array) -> Array {
    ///     Array::op("gram", &[x, y], || Ok(x.matmul(&y.t())))
    /// }
    ///
    /// let error = gram(&Array::ones(&[2, 3], DType::F32), &Array::ones(&[2, 4], DType::F32)).check().unwrap_err();
    /// assert_eq!((error.op(), error.location().unwrap().line()), (Some("gram"), line!() - 1));
    /// ```
    #[track_caller]
    pub fn op(name: &'static str, inputs: &[&Array], build: impl FnOnce() -> Result<Array>) -> Array {
        let [array] = Array::ops(name, inputs, || build().map(|array| [array]));
        array
    }

    /// [`Array::op`] for an op with several results. If one fails, all do.
    #[track_caller]
    pub(crate) fn ops<const N: usize>(
        name: &'static str,
        inputs: &[&Array],
        build: impl FnOnce() -> Result<[Array; N]>,
    ) -> [Array; N] {
        if let Some(&failed) = inputs.iter().find(|input| input.0.error.is_some()) {
            return std::array::from_fn(|_| failed.clone());
        }
        let _scope = inputs.first().map(|input| input.0.device.stream_in_use().enter());
        let _origin = Origin::enter_op(name, Location::caller());
        let began = NEXT_ID.load(Ordering::Relaxed);
        let built = build().and_then(|arrays| arrays.iter().try_for_each(Array::check).map(|()| arrays));
        let location = Location::caller();
        built.unwrap_or_else(|error| {
            let failed = if error.predates(began) {
                Array::failed(error)
            } else {
                Array::failed_call(&error, name, inputs, location)
            };
            std::array::from_fn(|_| failed.clone())
        })
    }

    #[cold]
    fn failed_call(error: &Error, name: &'static str, inputs: &[&Array], at: &'static Location<'static>) -> Array {
        let operands: Vec<String> = inputs.iter().map(|x| format!("{}{:?}", x.dtype(), x.shape())).collect();
        Array::failed(error.in_call(name, operands.join(", "), at))
    }

    /// An array that carries `error` through every later op.
    pub fn failed(error: Error) -> Array {
        let mut node = Node::new(&[], DType::F32, Device::cpu(), None, None);
        node.error = Some(error);
        Array(Arc::new(node))
    }

    /// The complex array that stands for these pairs.
    pub(crate) fn standing_for(pairs: Pairs) -> Array {
        let real = &pairs.array().0;
        let shape = &real.shape[..real.shape.len() - 1];
        let mut node = Node::new(shape, DType::C64, real.device.clone(), None, real.trace.clone());
        node.pairs = Some(Box::new(pairs));
        Array(Arc::new(node))
    }

    /// Applies a primitive, on the device of its inputs or, with none, on the current one.
    pub(crate) fn primitive(op: Op, inputs: &[&Array], shape: &[usize], dtype: DType) -> Result<Array> {
        let device = inputs.first().map_or_else(Device::current, |input| input.0.device.stream_in_use());
        let mut recipe = Recipe { op, inputs: Inputs::with_capacity(inputs.len()) };
        for input in inputs {
            recipe.inputs.push(input.for_use_on(&device)?);
        }
        // No transform may take an ordered op for a constant, even one without inputs.
        let trace = recipe.op.is_ordered().then(Trace::current).flatten();
        Array::assemble(recipe, shape, dtype, device, trace.as_ref())
    }

    /// Applies a primitive with several results, of these shapes and types.
    pub(crate) fn primitives(op: Op, inputs: &[&Array], results: &[(&[usize], DType)]) -> Result<Vec<Array>> {
        let parent = Array::primitive(op, inputs, &[], DType::Bool)?;
        let output = |(index, &(shape, dtype))| Array::primitive(Op::Output(index), &[&parent], shape, dtype);
        let outputs: Vec<Array> = results.iter().enumerate().map(output).collect::<Result<_>>()?;
        let describe = |x: &Array| OneResult { shape: x.0.shape.clone(), dtype: x.dtype(), node: Arc::downgrade(&x.0) };
        parent.0.results.get_or_init(|| outputs.iter().map(describe).collect());
        Ok(outputs)
    }

    /// A node as its recipe says, on `device`, that belongs to `trace` as well as to its inputs' traces.
    pub(crate) fn assemble(
        mut recipe: Recipe,
        shape: &[usize],
        dtype: DType,
        device: Device,
        trace: Option<&Trace>,
    ) -> Result<Array> {
        if dtype == DType::C64 || recipe.inputs.iter().any(Array::is_complex) {
            return complex::lower(recipe, shape, dtype, device, trace);
        }
        check_node(shape, dtype, &device)?;
        if shape.contains(&0) {
            recipe = Recipe { op: Op::Literal(Scalar::from_bits(dtype, 0)), inputs: Inputs::new() };
        }
        let trace = Trace::outermost(recipe.inputs.iter().filter_map(|input| input.0.trace()).chain(trace));
        Ok(Array(Arc::new(Node::new(shape, dtype, device, Some(recipe), trace))))
    }

    /// An array without a value, which stands for an argument of the function that `trace` runs.
    pub(crate) fn placeholder(shape: &[usize], dtype: DType, device: Device, trace: &Trace) -> Result<Array> {
        Array::assemble(Recipe { op: Op::Placeholder, inputs: Inputs::new() }, shape, dtype, device, Some(trace))
    }

    /// An array whose value `store` puts on the current device at once.
    pub(crate) fn stored(
        shape: &[usize],
        dtype: DType,
        store: impl FnOnce(&Device) -> Result<Storage>,
    ) -> Result<Array> {
        if shape.contains(&0) {
            return Array::primitive(Op::Iota, &[], shape, dtype);
        }
        let node = Node::new(shape, dtype, Device::current(), None, None);
        check_node(shape, dtype, &node.device)?;
        node.fill(store(&node.device)?);
        Ok(Array(Arc::new(node)))
    }

    /// This array as an input of work on `device`, which may be another stream of its own device.
    fn for_use_on(&self, device: &Device) -> Result<Array> {
        self.check()?;
        let home = &self.0.device;
        ensure!(home.same_hardware(device), Device, "arrays on {device} and on {home} meet: move one with `to`");
        self.transfer(device)
    }

    pub(crate) fn transfer(&self, device: &Device) -> Result<Array> {
        if self.0.device == *device {
            return Ok(self.clone());
        }
        let recipe = Recipe { op: Op::Transfer, inputs: [self.clone()].into_iter().collect() };
        Array::assemble(recipe, self.shape(), self.dtype(), device.clone(), None)
    }
}

fn check_node(shape: &[usize], dtype: DType, device: &Device) -> Result<()> {
    shape::check_size(shape, dtype)?;
    ensure!(device.queue()?.capabilities().dtypes.contains(&dtype), DType, "{device} cannot hold {dtype}");
    Ok(())
}
