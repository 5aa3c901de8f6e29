//! The node behind an array, and the ways to make one.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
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
    /// Increases in the order in which nodes are made.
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
    pub results: OnceLock<Box<[ResultInfo]>>,
    /// The real array behind a complex one. Such a node has neither a recipe nor a value.
    pub pairs: Option<Box<Pairs>>,
    /// Its index in the list of the latest walk that reached it.
    pub(super) visit_index: AtomicUsize,
    /// Whether an evaluation computed this inside a kernel without storing it, although somebody held it.
    pub was_fused_away: AtomicBool,
    pub state: Mutex<State>,
}

/// One of the results of a node with several: an [`Op::Output`], if anyone still holds it.
pub(crate) struct ResultInfo {
    pub shape: Dims,
    pub dtype: DType,
    pub node: Weak<Node>,
}

/// The part of a node that evaluation changes, under the [`GraphLock`](super::GraphLock).
pub(crate) struct State {
    /// How to compute the value. It is dropped once the value is there and no trace needs it.
    pub recipe: Option<Recipe>,
    pub storage: Option<Box<Storage>>,
}

/// A primitive and its inputs.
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
            visit_index: AtomicUsize::new(0),
            was_fused_away: AtomicBool::new(false),
            state: Mutex::new(State { recipe, storage: None }),
        }
    }

    /// The id that the next node will get, at the least.
    pub fn peek_id() -> u64 {
        NEXT_ID.load(Ordering::Relaxed)
    }

    /// The active trace that this node belongs to.
    pub fn trace(&self) -> Option<&Trace> {
        self.trace.as_ref().filter(|trace| trace.is_active())
    }

    /// Gives the node its value, and drops its inputs unless a trace needs them.
    pub fn set_storage(&self, storage: Storage) {
        self.state.lock().storage = Some(Box::new(storage));
        self.release_inputs();
    }

    /// Drops the inputs of a node that has its value, if no trace needs them any more.
    pub fn release_inputs(&self) {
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
                if pending.is_empty() { pending = inputs } else { pending.extend(inputs) }
            }
        }
    }
}

impl Array {
    /// An array that carries `error` through every later op.
    pub fn failed(error: Error) -> Array {
        let mut node = Node::new(&[], DType::F32, Device::cpu(), None, None);
        node.error = Some(error);
        Array(Arc::new(node))
    }

    /// The complex array with these pairs of real and imaginary parts.
    pub(crate) fn from_pairs(pairs: Pairs) -> Array {
        let real = &pairs.array().0;
        let shape = &real.shape[..real.shape.len() - 1];
        let mut node = Node::new(shape, DType::C64, real.device.clone(), None, real.trace.clone());
        node.pairs = Some(Box::new(pairs));
        Array(Arc::new(node))
    }

    /// Applies a primitive, on the device of its inputs or, with none, on the current one.
    pub(crate) fn primitive(op: Op, inputs: &[&Array], shape: &[usize], dtype: DType) -> Result<Array> {
        let device = inputs.first().map_or_else(Device::current, |input| input.0.device.stream_in_use());
        let mut recipe = Recipe { op, inputs: Inputs::new() };
        for &input in inputs {
            let is_ready = input.0.error.is_none() && input.0.device == device;
            recipe.inputs.push(if is_ready { input.clone() } else { input.for_use_on(&device)? });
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
        let describe =
            |x: &Array| ResultInfo { shape: x.0.shape.clone(), dtype: x.dtype(), node: Arc::downgrade(&x.0) };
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

    /// An array without a value, for an argument of the function that `trace` runs.
    pub(crate) fn placeholder(shape: &[usize], dtype: DType, device: Device, trace: &Trace) -> Result<Array> {
        Array::assemble(Recipe { op: Op::Placeholder, inputs: Inputs::new() }, shape, dtype, device, Some(trace))
    }

    /// An array on the current device with a copy of some row-major bytes.
    pub(crate) fn uploaded(bytes: &[u8], shape: &[usize], dtype: DType) -> Result<Array> {
        if shape.contains(&0) {
            return Array::primitive(Op::Iota, &[], shape, dtype);
        }
        let node = Node::new(shape, dtype, Device::current(), None, None);
        check_node(shape, dtype, &node.device)?;
        node.set_storage(node.device.queue()?.upload(bytes, shape)?);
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
