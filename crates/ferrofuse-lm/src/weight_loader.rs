//! Gives a decoder's parameters their values, and knows the memory that this takes on the way.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use ferrofuse::{Array, Arrays, DType, Format, Quantized, Tree, async_eval, compile, eval};
use ferrofuse_nn::{Module, Weight};

use crate::blocks::HostTable;
use crate::bytes::is_offloaded;
use crate::checkpoint::{Config, layer_index};
use crate::quantization::{Method, Scheme};
use crate::tensors::Tensors;
use crate::{Decoder, Error, Result, bytes, random_weights};

/// Where weights come from.
pub(crate) enum Source<'a> {
    Tensors(Tensors),
    /// Blanks in this type, and in the formats that a config tells.
    Blanks(&'a Config, DType),
}

/// For each weight, the bytes that are held beside it while it is read.
#[derive(Default)]
pub(crate) struct Overheads(HashMap<String, u64>);

impl Overheads {
    /// The most bytes that [`read`] holds on the device at once.
    pub fn peak(&self, decoder: &Decoder) -> u64 {
        let (mut held, mut peak) = (0u64, 0);
        for (layer, weight) in in_reading_order(decoder) {
            let with_it = held.saturating_add(bytes::total(weight));
            peak = with_it.saturating_add(self.0.get(&layer).copied().unwrap_or(0)).max(peak);
            // One that goes to the host may be made on the device.
            held = if is_offloaded(weight) { held } else { with_it };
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
        update_others(decoder, |name, blank| tensors.parameter(name, blank))?;
        decoder.try_update(|name, table: &mut HostTable| table.load(name, &mut tensors))?;
        tensors.finish()?;
    }
    Ok(Overheads(overheads))
}

/// Computes the parameters one at a time, so that what a weight was converted from is freed at once.
pub(crate) fn read(decoder: &mut Decoder) -> Result<()> {
    if is_offloaded(decoder) {
        // A view of a joined tensor would keep on the device the part that is to leave it.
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

/// Replaces the parameters with made-up ones, on the current device.
pub(crate) fn randomise(decoder: &mut Decoder) -> Result<()> {
    let mut seeds = 1..;
    let mut seed = || seeds.next().unwrap_or_default();
    decoder.try_update(|_, weight: &mut Weight| {
        let random = random_weights::weight_like(weight, seed());
        *weight = if is_offloaded(weight) { random.map_arrays(Array::offload) } else { random };
        weight.check()
    })?;
    update_others(decoder, |_, blank| Ok(random_weights::array_like(blank, seed())))
}

/// The embedding and the head take the most room to convert, so they go first.
fn in_reading_order(decoder: &Decoder) -> Vec<(String, &Weight)> {
    let mut weights = decoder.find::<Weight>();
    weights.sort_by_key(|(layer, _)| layer_index(layer).is_some());
    weights
}

/// Replaces the parameters that are no part of a [`Weight`].
fn update_others(decoder: &mut Decoder, mut new: impl FnMut(&str, &Array) -> Result<Array>) -> Result<()> {
    let of_weights = decoder.weight_parts();
    decoder.try_update(|name, parameter: &mut Array| {
        if !of_weights.contains(name) {
            *parameter = new(name, parameter)?;
        }
        Ok(())
    })
}

impl Source<'_> {
    fn method(&self) -> Result<Method> {
        match self {
            Source::Tensors(tensors) => Ok(tensors.method),
            Source::Blanks(config, _) => Method::of(config),
        }
    }

    /// The weight of a layer as it is stored.
    fn weight(&mut self, layer: &str, blank: &Weight) -> Result<Weight> {
        match self {
            Source::Tensors(tensors) => tensors.weight(layer, &blank.shape()),
            Source::Blanks(config, dtype) => {
                let shape = blank.shape();
                Ok(match Method::of(config)?.expected_format(config, layer, shape[shape.len() - 1])? {
                    Some(format) => random_weights::packed_blank(format, &shape, *dtype).into(),
                    None => blank.astype(*dtype),
                })
            }
        }
    }
}

/// The way from a stored weight to the one that runs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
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

/// The temporary bytes of conversions, by all that they depend on. Finding them takes compiling.
#[derive(Default)]
struct Costs(HashMap<(Vec<usize>, DType, Option<Format>, Conversion), u64>);

impl Costs {
    /// The bytes that are held beside a weight while it is made.
    fn overhead(&mut self, stored: &Weight, conversion: Conversion) -> Result<u64> {
        let format = stored.quantized().map(Quantized::format);
        let converts = conversion.scheme.is_some() || (format.is_none() && stored.dtype() != conversion.dtype);
        // A stack of experts may be cut from a tensor that holds two.
        let sources = if stored.shape().len() == 3 { 2 } else { u64::from(converts) };
        let source_bytes = bytes::total(stored).saturating_mul(sources);
        if !converts {
            return Ok(source_bytes);
        }
        let temporaries = match self.0.entry((stored.shape(), stored.dtype(), format, conversion)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => {
                let allocated = compile(|stored: &Weight| conversion.apply(stored)).memory(stored)? as u64;
                // A device may hand out a slightly larger block that it has.
                *unknown.insert((allocated + allocated / 16).saturating_sub(bytes::total(&conversion.apply(stored))))
            }
        };
        Ok(source_bytes.saturating_add(temporaries))
    }
}
