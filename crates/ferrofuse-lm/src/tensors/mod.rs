//! The tensors in a checkpoint's files, and which of them fills each parameter of a model.

mod edit;
mod head;

use std::collections::{HashMap, HashSet};

use ferrofuse::{Array, DType, Tree, s, stack};
use ferrofuse_nn::Weight;

pub use self::edit::{concat_rows, take_rows};
use crate::quantization::QuantMethod;
use crate::{Error, Result};

/// A checkpoint's mapped tensors, by name. None is read until it is evaluated.
pub struct Tensors {
    stored: HashMap<String, Weight>,
    /// The tensors that a parameter has asked for.
    taken: HashSet<String>,
    /// Whether a bias that is not stored is zero.
    biases_are_optional: bool,
    /// The name of the token embedding.
    embedding: &'static str,
    pub(crate) method: QuantMethod,
}

impl Tensors {
    pub(crate) fn new(
        stored: HashMap<String, Weight>,
        method: QuantMethod,
        embedding: &'static str,
        biases_are_optional: bool,
    ) -> Tensors {
        Tensors { stored, taken: HashSet::new(), biases_are_optional, embedding, method }
    }

    /// Fails if a tensor was left over: without it the model would run, and be wrong.
    pub(crate) fn finish(self) -> Result<()> {
        let left = self
            .stored
            .iter()
            .filter(|&(name, tensor)| !self.taken.contains(name) && !self.method.can_ignore(name, tensor));
        match left.map(|(name, _)| name).min() {
            Some(name) => Err(Error::tensor(name, "is in the checkpoint, but the config has no place for it")),
            None => Ok(()),
        }
    }

    /// The type that the weights are stored in, if a model can run in it. GGUF's blocks have none.
    pub(crate) fn dtype(&self) -> Option<DType> {
        let part = |name: &str| self.stored.get(&format!("{}.{name}", self.embedding));
        let stored = part("scales").or(part("weight")).filter(|stored| stored.quantized().is_none())?.dtype();
        (stored.is_half() || stored == DType::F32).then_some(stored)
    }

    /// The weight of a layer as it is stored, which must have this shape.
    pub(crate) fn weight(&mut self, layer: &str, shape: &[usize]) -> Result<Weight> {
        let name = format!("{layer}.weight");
        self.method.stack_experts(&mut self.stored, layer, shape[0]);
        self.method.join(&mut self.stored, &name, shape)?;
        match (name.split_once(".experts."), shape) {
            (Some((mlp, weight)), &[count, outputs, inputs]) if !self.stored.contains_key(&name) => {
                self.experts(mlp, weight, [count, outputs, inputs])
            }
            _ => self.take(&name, shape),
        }
    }

    /// The value of any other parameter, with the shape and the type of `like`.
    pub(crate) fn parameter(&mut self, name: &str, like: &Array) -> Result<Array> {
        if self.biases_are_optional && name.ends_with(".bias") && !self.stored.contains_key(name) {
            return Ok(like.clone());
        }
        let tensor = self.take_numbers(name, like.shape(), like.dtype().is_float())?;
        Ok(tensor.dense().astype(like.dtype()))
    }

    /// Takes out a tensor that holds one float, if there is one.
    pub(crate) fn extract_scalar(&mut self, name: &str) -> Result<Option<f32>> {
        let Some(tensor) = self.stored.remove(name).map(|tensor| tensor.dense()) else { return Ok(None) };
        tensor.check()?;
        if tensor.size() != 1 || !tensor.dtype().is_float() {
            return Err(Error::tensor(name, "must hold one float"));
        }
        Ok(Some(tensor.astype(DType::F32).item()?))
    }

    /// Takes out a matrix with any number of rows of `width`. With `may_be_codes`, that may be FP8 codes as bytes.
    pub(crate) fn extract_rows(&mut self, name: &str, width: usize, may_be_codes: bool) -> Result<Weight> {
        let stored = self.stored.get(name).ok_or_else(|| missing(name))?;
        let shape = [stored.shape().first().copied().unwrap_or(0), width];
        let is_codes = may_be_codes && self.method.has_float8() && stored.dtype() == DType::U8;
        self.take_numbers(name, &shape, !is_codes)
    }

    /// One projection of all of a layer's experts. They are stored one by one, or stacked with a fused `gate_up_proj`.
    fn experts(&mut self, layer: &str, weight: &str, [count, outputs, inputs]: [usize; 3]) -> Result<Weight> {
        let name = |rest: &str| format!("{layer}.experts.{rest}");
        if !self.stored.contains_key(&name("gate_up_proj")) {
            let expert = |index| self.dense(&name(&format!("{index}.{weight}")), &[outputs, inputs]);
            let experts: Vec<Array> = (0..count).map(expert).collect::<Result<_>>()?;
            return Ok(stack(&experts, 0).into());
        }
        let mut half = |first: usize| {
            let joined = self.take(&name("gate_up_proj"), &[count, 2 * outputs, inputs])?;
            let cut = joined.map_arrays(|part| part.slice(s![.., first..first + outputs]));
            // Kernels need quantised rows to be contiguous.
            Ok(if cut.quantized().is_some() { cut.map_arrays(Array::copy) } else { cut })
        };
        match weight {
            "gate_proj.weight" => half(0),
            "up_proj.weight" => half(outputs),
            _ => self.take(&name("down_proj"), &[count, outputs, inputs]),
        }
    }

    fn dense(&mut self, name: &str, shape: &[usize]) -> Result<Array> {
        self.take(name, shape).map(|stored| stored.dense())
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Weight> {
        self.take_numbers(name, shape, true)
    }

    fn take_numbers(&mut self, name: &str, shape: &[usize], are_floats: bool) -> Result<Weight> {
        self.method.join(&mut self.stored, name, shape)?;
        let tensor = self.stored.get(name).ok_or_else(|| missing(name))?;
        self.taken.insert(name.to_owned());
        tensor.check()?;
        if are_floats && tensor.dtype() == DType::U8 && self.method.has_float8() {
            return Err(Error::tensor(
                name,
                format!("holds 8-bit floats, but its `{}` is missing", self.method.scales()),
            ));
        }
        if tensor.dtype().is_float() != are_floats {
            let wanted = if are_floats { "floats" } else { "integers" };
            return Err(Error::tensor(name, format!("holds {}, not {wanted}", tensor.dtype())));
        }
        if tensor.shape() != shape {
            let problem = format!("has the shape {:?}, but the config calls for {shape:?}", tensor.shape());
            return Err(Error::tensor(name, problem));
        }
        Ok(tensor.clone())
    }
}

fn missing(name: &str) -> Error {
    Error::tensor(name, "is missing from the checkpoint")
}
