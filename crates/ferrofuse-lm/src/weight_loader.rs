//! Fills a decoder's parameters from a checkpoint, and computes the extra memory that loading takes.

use std::collections::HashMap;

use ferrofuse::{Array, Arrays, DType, Format, Quantized, Tree, async_eval, compile, eval};
use ferrofuse_nn::{Module, Weight};

use crate::blocks::HostTable;
use crate::bytes::is_offloaded;
use crate::checkpoint::{Config, layer_index};
use crate::quantization::{QuantMethod, Scheme};
use crate::tensors::Tensors;
use crate::{Decoder, Error, Result, bytes, random_weights};

/// Where weights come from.
pub(crate) enum Source<'a> {
    Tensors(Tensors),
    /// Zeros of this type, in the quantised formats that a config describes.
    Zeros(&'a Config, DType),
}

/// For each weight, the temporary bytes that loading it takes.
#[derive(Default)]
pub(crate) struct Overheads(HashMap<String, u64>);

impl Overheads {
    /// The most bytes that [`read`] holds on the device at once.
    pub fn peak(&self, decoder: &Decoder) -> u64 {
        let (mut held, mut peak) = (0u64, 0);
        for (layer, weight) in in_reading_order(decoder) {
            let with_weight = held.saturating_add(bytes::total(weight));
            peak = with_weight.saturating_add(self.0.get(&layer).copied().unwrap_or(0)).max(peak);
            // An offloaded weight may be converted on the device, but does not stay there.
            held = if is_offloaded(weight) { held } else { with_weight };
        }
        peak
    }
}

/// Gives each parameter its lazy value, in its own type.
pub(crate) fn fill(decoder: &mut Decoder, mut source: Source, asked: Option<Scheme>) -> Result<Overheads> {
    let (mut costs, mut overheads) = (Costs::default(), HashMap::new());
    let method = source.method()?;
    decoder.try_update(|layer, weight: &mut Weight| {
        let stored = source.weight(layer, weight)?;
        let conversion = Conversion { dtype: weight.dtype(), scheme: asked.filter(|s| s.changes(layer, &stored)) };
        *weight = conversion.apply(&stored);
        weight.check()?;
        // Repacking holds the original, and one step between that and the result.
        let is_repacked = stored.quantized().is_some_and(|packed| method.repacks(packed.format()));
        let repacking = if is_repacked { bytes::total(&stored).saturating_mul(2) } else { 0 };
        overheads.insert(layer.to_owned(), costs.overhead(&stored, conversion)?.saturating_add(repacking));
        Ok::<_, Error>(())
    })?;
    if let Source::Tensors(mut tensors) = source {
        update_others(decoder, &mut |name, like| tensors.parameter(name, like))?;
        decoder.try_update(|name, table: &mut HostTable| table.load(name, &mut tensors))?;
        tensors.finish()?;
    }
    Ok(Overheads(overheads))
}

/// Computes the parameters one at a time, so that what a weight was converted from is freed at once.
pub(crate) fn read(decoder: &mut Decoder) -> Result<()> {
    if is_offloaded(decoder) {
        // A view of a fused tensor would keep the offloaded part of that on the device too.
        decoder.try_update(|layer, weight: &mut Weight| {
            if layer_index(layer).is_some() && !is_offloaded(weight) {
                *weight = (*weight).map_arrays(Array::copy);
            }
            weight.check()
        })?;
    }
    in_reading_order(decoder).into_iter().try_for_each(|(_, weight)| async_eval(weight))?;
    decoder.arrays().into_iter().try_for_each(async_eval)?;
    Ok(eval(&*decoder)?)
}

/// Replaces the parameters with random ones, on the current device.
pub(crate) fn randomise(decoder: &mut Decoder) -> Result<()> {
    let mut last_seed = 0;
    let mut seed = || {
        last_seed += 1;
        last_seed
    };
    decoder.try_update(|_, weight: &mut Weight| {
        let random = random_weights::weight_like(weight, seed());
        *weight = if is_offloaded(weight) { random.map_arrays(Array::offload) } else { random };
        weight.check()
    })?;
    update_others(decoder, &mut |_, like| Ok(random_weights::array_like(like, seed())))
}

/// The embedding and the LM head take the most memory to convert, so they go first.
fn in_reading_order(decoder: &Decoder) -> Vec<(String, &Weight)> {
    let (mut outer, in_layers): (Vec<_>, Vec<_>) =
        decoder.find::<Weight>().into_iter().partition(|(name, _)| layer_index(name).is_none());
    outer.extend(in_layers);
    outer
}

/// Replaces the parameters that are no part of a [`Weight`].
fn update_others(decoder: &mut Decoder, new: &mut dyn FnMut(&str, &Array) -> Result<Array>) -> Result<()> {
    let weight_parts = decoder.weight_parts();
    decoder.try_update(|name, parameter: &mut Array| {
        if !weight_parts.contains(name) {
            *parameter = new(name, parameter)?;
        }
        Ok(())
    })
}

impl Source<'_> {
    fn method(&self) -> Result<QuantMethod> {
        match self {
            Source::Tensors(tensors) => Ok(tensors.method),
            Source::Zeros(config, _) => QuantMethod::of(config),
        }
    }

    /// The weight of a layer as it is stored.
    fn weight(&mut self, layer: &str, like: &Weight) -> Result<Weight> {
        match self {
            Source::Tensors(tensors) => tensors.weight(layer, &like.shape()),
            Source::Zeros(config, dtype) => {
                let shape = like.shape();
                Ok(match QuantMethod::of(config)?.expected_format(config, layer, shape[shape.len() - 1])? {
                    Some(format) => random_weights::packed_zeros(format, &shape, *dtype).into(),
                    None => like.astype(*dtype),
                })
            }
        }
    }
}

/// How a stored weight becomes the one that runs.
#[derive(Clone, Copy, PartialEq)]
struct Conversion {
    dtype: DType,
    scheme: Option<Scheme>,
}

impl Conversion {
    fn apply(self, stored: &Weight) -> Weight {
        let weight = stored.astype(self.dtype);
        self.scheme.map_or(weight.clone(), |scheme| scheme.quantize(&weight))
    }
}

/// A cache of the temporary bytes of conversions, since finding them takes compiling.
#[derive(Default)]
struct Costs(Vec<(CostKey, u64)>);

#[derive(PartialEq)]
struct CostKey {
    shape: Vec<usize>,
    dtype: DType,
    format: Option<Format>,
    conversion: Conversion,
}

impl Costs {
    /// The temporary bytes that loading a weight takes.
    fn overhead(&mut self, stored: &Weight, conversion: Conversion) -> Result<u64> {
        let format = stored.quantized().map(Quantized::format);
        let converts = conversion.scheme.is_some() || (format.is_none() && stored.dtype() != conversion.dtype);
        // A stack of experts may be sliced from a fused `gate_up_proj` of twice its size.
        let sources = if stored.shape().len() == 3 { 2 } else { u64::from(converts) };
        let source_bytes = bytes::total(stored).saturating_mul(sources);
        if !converts {
            return Ok(source_bytes);
        }
        let key = CostKey { shape: stored.shape(), dtype: stored.dtype(), format, conversion };
        if let Some((_, temporaries)) = self.0.iter().find(|(known, _)| *known == key) {
            return Ok(source_bytes.saturating_add(*temporaries));
        }
        let allocated = compile(|stored: &Weight| conversion.apply(stored)).memory(stored)? as u64;
        // The allocator may reuse a slightly larger block.
        let temporaries = (allocated + allocated / 16).saturating_sub(bytes::total(&conversion.apply(stored)));
        self.0.push((key, temporaries));
        Ok(source_bytes.saturating_add(temporaries))
    }
}
