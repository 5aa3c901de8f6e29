//! An embedding that is too large for any device, and so stays in the checkpoint's files.

use std::fmt;
use std::sync::Arc;

use ferrofuse::{Array, DType, Format, Quantized, io};
use ferrofuse_nn::{Module, Weight};

use crate::tensors::Tensors;
use crate::{Error, Result};

/// An embedding table of which each pass reads only the rows that it needs. It has no parameters, so it takes none of a
/// device's memory, and is neither trained nor quantised on loading.
///
/// The loader finds it under its field's name, as `weight` or as `shard_0.weight` and so on: dense, quantised, or FP8
/// with one `weight_scale`.
#[derive(Clone, Module)]
pub struct HostTable {
    #[module(setting)]
    stored: Stored,
    #[module(setting)]
    embedding_dim: usize,
    #[module(setting)]
    dtype: DType,
    /// How many shards it is written in.
    #[module(setting)]
    parts: usize,
}

#[derive(Clone)]
struct Stored {
    shards: Arc<[Weight]>,
    /// What all values are multiplied by.
    scale: Option<f32>,
}

/// A compiled function hashes this text, and so traces again for another table.
impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Pointer::fmt(&self.shards, f)
    }
}

impl HostTable {
    /// An empty table, which [`convert`](crate::convert) writes in `parts` shards. Until it is loaded it has one row of
    /// zeros.
    pub fn new(embedding_dim: usize, dtype: DType, parts: usize) -> HostTable {
        let zeros = Array::from_host(Arc::new(vec![0u8; embedding_dim * dtype.size()]), &[1, embedding_dim], dtype);
        HostTable { stored: Stored { shards: [zeros.into()].into(), scale: None }, embedding_dim, dtype, parts }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.stored.shards.iter().map(|shard| shard.shape()[0]).sum()
    }

    /// From `I32` ids of any shape to `[.., embedding_dim]`.
    pub fn forward(&self, ids: &Array) -> Array {
        let rows = io::read_rows(&self.stored.shards, ids).map_or_else(Array::failed, |rows| rows.dense());
        let values = if rows.dtype() == DType::U8 { float8_values(ids).take(&rows, 0) } else { rows };
        self.stored.scale.map_or(values.clone(), |scale| values.astype(DType::F32) * scale).astype(self.dtype)
    }

    /// Takes its shards out of a checkpoint's tensors, without reading them.
    pub(crate) fn load(&mut self, name: &str, tensors: &mut Tensors) -> Result<()> {
        let whole = format!("{name}.weight");
        let numbered = (0..).map(|number| format!("{name}.{}.weight", shard_name(number)));
        let numbered: Vec<String> = numbered.take_while(|shard| tensors.get(shard).is_some()).collect();
        let names = if numbered.is_empty() { vec![whole.clone()] } else { numbered };
        let scale = tensors.extract_scalar(&format!("{name}.weight_scale"))?;
        let shards = names.iter().map(|shard| tensors.extract_rows(shard, self.embedding_dim, scale.is_some()));
        self.stored = Stored { shards: shards.collect::<Result<_>>()?, scale };
        let rows = self.forward(&Array::zeros(&[1], DType::I32));
        rows.check().map_err(|error| Error::tensor(&whole, format!("cannot stay on the host: {}", error.message())))
    }

    /// The table as dense shards, by name. Each is read when it is evaluated.
    pub(crate) fn shards(&self) -> impl Iterator<Item = (String, Weight)> {
        let (rows, parts) = (self.rows(), self.parts.min(self.rows()));
        (0..parts).map(move |number| {
            let [start, end] = [number, number + 1].map(|number| rows * number / parts);
            (shard_name(number), self.forward(&(Array::arange(end - start) + start)).into())
        })
    }
}

fn shard_name(number: usize) -> String {
    format!("shard_{number}")
}

/// The values of the 256 FP8 codes, on the device of `like`.
fn float8_values(like: &Array) -> Array {
    like.device().scope(|| {
        let codes = Array::arange(256).astype(DType::U8);
        Quantized::from_scaled(codes, Array::ones(&[2], DType::F32), Format::Fp8 { group: 128 }).dequantize()
    })
}
