//! What a family can do to a checkpoint's tensors before they fill its parameters. All of it is lazy.

use std::sync::Arc;

use ferrofuse::{Array, Arrays, DType, Tree, concatenate, s};
use ferrofuse_nn::Weight;

use super::Tensors;
use crate::checkpoint::{Config, layer_index};
use crate::{Error, Result};

impl Tensors {
    /// The names of all tensors, in no order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.stored.keys().map(String::as_str)
    }

    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Option<&Weight> {
        self.stored.get(name)
    }

    /// Adds a tensor, or replaces one.
    pub fn insert(&mut self, name: String, tensor: impl Into<Weight>) {
        self.stored.insert(name, tensor.into());
    }

    /// Takes out the weight of this name and shape, if there is one. Parts that it was quantised into go with it.
    pub fn extract(&mut self, name: &str, shape: &[usize]) -> Result<Option<Weight>> {
        self.method.join(&mut self.stored, name, shape)?;
        let weight = self.stored.contains_key(name).then(|| self.take(name, shape)).transpose()?;
        self.stored.remove(name);
        Ok(weight)
    }

    /// Forgets the tensors whose names are chosen.
    pub fn remove(&mut self, chosen: impl Fn(&str) -> bool) {
        self.stored.retain(|name, _| !chosen(name));
    }

    /// Gives each tensor a new name.
    pub fn rename(&mut self, new: impl Fn(&str) -> String) {
        self.stored = self.stored.drain().map(|(name, tensor)| (new(&name), tensor)).collect();
    }

    /// Changes the tensors whose names are chosen.
    pub fn update<T: Into<Weight>>(&mut self, chosen: impl Fn(&str) -> bool, change: impl Fn(&Weight) -> T) {
        for (_, tensor) in self.stored.iter_mut().filter(|(name, _)| chosen(name)) {
            *tensor = change(tensor).into();
        }
    }

    /// Cuts each layer's `joined` module into `parts`, by rows. All parts but the first have `rows(layer)` of them.
    pub fn split(&mut self, joined: &str, parts: &[&str], rows: impl Fn(usize) -> Result<usize>) -> Result<()> {
        let joined = format!(".{joined}.");
        for (name, tensor) in self.stored.extract_if(|name, _| name.contains(&joined)).collect::<Vec<_>>() {
            let (count, size) = (tensor.shape().first().copied().unwrap_or(0), rows(layer_index(&name).unwrap_or(0))?);
            let Some(first) = count.checked_sub(size * parts.len().saturating_sub(1)).filter(|&first| first > 0) else {
                let problem = format!("has {count} rows, which are too few to hold {}", parts.join(", "));
                return Err(Error::tensor(&name, problem));
            };
            let mut start = 0;
            for (part, end) in parts.iter().zip((0..).map(|index| first + index * size)) {
                let cut = tensor.map_arrays(|array| array.slice(s![start..end]));
                self.stored.insert(name.replace(&joined, &format!(".{part}.")), cut);
                start = end;
            }
        }
        Ok(())
    }

    /// Cuts each `qkv_proj` into `q_proj`, `k_proj` and `v_proj`, by the config's `num_key_value_heads` and `head_dim`.
    pub fn split_qkv(&mut self, config: &Config) -> Result<()> {
        let key_rows = |_| Ok(config.size("num_key_value_heads")? * config.size("head_dim")?);
        self.split("qkv_proj", &["q_proj", "k_proj", "v_proj"], key_rows)
    }
}

/// These rows of a tensor, in memory of their own. Packed ones stay packed.
pub fn take_rows(tensor: &Weight, order: impl Iterator<Item = usize>) -> Weight {
    let order: Vec<u8> = order.flat_map(|row| (row as u32).to_le_bytes()).collect();
    let count = order.len() / DType::U32.size();
    let order = Array::from_host(Arc::new(order), &[count], DType::U32);
    tensor.map_arrays(|part| part.take(&order, 0))
}

/// The rows of one tensor and then those of another. They stay packed only if both have the same format.
pub fn join_rows(first: &Weight, second: &Weight) -> Weight {
    let format = |tensor: &Weight| tensor.quantized().map(|packed| packed.format());
    if format(first) != format(second) {
        return concatenate(&[first.dense(), second.dense()], 0).into();
    }
    let (mut joined, mut rest) = (first.clone(), second.arrays().into_iter());
    joined.visit_mut(&mut |part| *part = concatenate(&Vec::from_iter([&*part].into_iter().chain(rest.next())), 0));
    joined
}
