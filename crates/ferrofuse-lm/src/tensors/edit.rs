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

    /// Removes and returns the weight of this name and shape, if there is one. A quantised one is assembled from its
    /// parts.
    pub fn extract(&mut self, name: &str, shape: &[usize]) -> Result<Option<Weight>> {
        self.method.join(&mut self.stored, name, shape)?;
        let weight = self.stored.contains_key(name).then(|| self.take(name, shape)).transpose()?;
        self.stored.remove(name);
        Ok(weight)
    }

    /// Removes the tensors whose names match.
    pub fn remove_if(&mut self, matches: impl Fn(&str) -> bool) {
        self.remove_if_dyn(&matches);
    }

    /// Maps each tensor's name to a new one.
    pub fn rename(&mut self, new_name: impl Fn(&str) -> String) {
        self.rename_dyn(&new_name);
    }

    /// Replaces each tensor whose name matches by a function of it.
    pub fn update<T: Into<Weight>>(&mut self, matches: impl Fn(&str) -> bool, change: impl Fn(&Weight) -> T) {
        self.update_dyn(&matches, &|tensor| change(tensor).into());
    }

    /// Splits each layer's `fused` module into `parts`, by rows. Every part but the first has `rows(layer)` rows.
    pub fn split(&mut self, fused: &str, parts: &[&str], rows: impl Fn(usize) -> Result<usize>) -> Result<()> {
        self.split_dyn(fused, parts, &rows)
    }

    /// Splits each `qkv_proj` into `q_proj`, `k_proj` and `v_proj`, by the config's `num_key_value_heads` and
    /// `head_dim`.
    pub fn split_qkv(&mut self, config: &Config) -> Result<()> {
        let key_rows = |_| Ok(config.size("num_key_value_heads")? * config.size("head_dim")?);
        self.split("qkv_proj", &["q_proj", "k_proj", "v_proj"], key_rows)
    }
}

// Families call the methods above with dozens of closures. These bodies are compiled once for all of them.
impl Tensors {
    fn remove_if_dyn(&mut self, matches: &dyn Fn(&str) -> bool) {
        self.stored.retain(|name, _| !matches(name));
    }

    fn rename_dyn(&mut self, new_name: &dyn Fn(&str) -> String) {
        for (name, tensor) in std::mem::take(&mut self.stored) {
            self.stored.insert(new_name(&name), tensor);
        }
    }

    fn update_dyn(&mut self, matches: &dyn Fn(&str) -> bool, change: &dyn Fn(&Weight) -> Weight) {
        for (name, tensor) in &mut self.stored {
            if matches(name) {
                *tensor = change(tensor);
            }
        }
    }

    fn split_dyn(&mut self, fused: &str, parts: &[&str], rows: &dyn Fn(usize) -> Result<usize>) -> Result<()> {
        let fused = format!(".{fused}.");
        let found: Vec<(String, Weight)> = self.stored.extract_if(|name, _| name.contains(&fused)).collect();
        for (name, tensor) in found {
            let total_rows = tensor.shape().first().copied().unwrap_or(0);
            let part_rows = rows(layer_index(&name).unwrap_or(0))?;
            let later_rows = part_rows.saturating_mul(parts.len().saturating_sub(1));
            if total_rows <= later_rows {
                let problem = format!("has {total_rows} rows, which are too few to hold {}", parts.join(", "));
                return Err(Error::tensor(&name, problem));
            }
            let mut range = 0..total_rows - later_rows;
            for part in parts {
                let cut = tensor.map_arrays(|array| array.slice(s![range.clone()]));
                self.stored.insert(name.replace(&fused, &format!(".{part}.")), cut);
                range = range.end..range.end.saturating_add(part_rows);
            }
        }
        Ok(())
    }
}

/// Gathers rows of a tensor into memory of their own. A quantised tensor stays quantised.
pub fn take_rows(tensor: &Weight, mut rows: impl Iterator<Item = usize>) -> Weight {
    take_rows_dyn(tensor, &mut rows)
}

fn take_rows_dyn(tensor: &Weight, rows: &mut dyn Iterator<Item = usize>) -> Weight {
    let mut bytes = Vec::new();
    for row in rows {
        bytes.extend_from_slice(&(row as u32).to_le_bytes());
    }
    let count = bytes.len() / DType::U32.size();
    let indices = Array::from_host(Arc::new(bytes), &[count], DType::U32);
    tensor.map_arrays(|part| part.take(&indices, 0))
}

/// Concatenates two tensors along their rows. The result is quantised only if both have the same format.
pub fn concat_rows(first: &Weight, second: &Weight) -> Weight {
    let format = |tensor: &Weight| tensor.quantized().map(|packed| packed.format());
    if format(first) != format(second) {
        return concatenate(&[first.dense(), second.dense()], 0).into();
    }
    let mut parts_of_second = second.arrays().into_iter();
    first.map_arrays(|part| match parts_of_second.next() {
        Some(other) => concatenate(&[part, other], 0),
        None => part.clone(),
    })
}
