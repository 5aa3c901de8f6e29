//! Writes a model as a new checkpoint: dense as transformers and mlx-lm read it, or quantised as mlx-lm does.

mod config;
mod destination;

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use ferrofuse::{Array, concatenate, eval, io, s};
use ferrofuse_nn::{Linear, Module, Weight};
use serde_json::{Value, json};

use crate::architecture::Export;
use crate::blocks::HostTable;
use crate::checkpoint::files::Object;
use crate::checkpoint::{Config, INDEX, SINGLE_FILE, nested_name, shard_name};
use crate::quantization::Scheme;
use crate::text::TextFiles;
use crate::vision::PREPROCESSOR_FILE;
use crate::{Decoder, DraftKind, Error, LoadOptions, Model, Result, models};

/// A file is closed once it has this many bytes, so no more than that and one tensor is in memory.
const SHARD_BYTES: usize = 1 << 29;

/// Named arrays that are computed together.
type TensorGroup = Vec<(String, Array)>;

/// Writes the model at `source` to the folder `out`, in `options.bits` bits or, without that, with dense weights. An
/// `options.adapter` is merged into them, and the folder gets the tokenizer and the template that would run. A vision
/// tower is kept, and stays dense. An MTP head that can draft is kept too.
///
/// `out` must be new or empty, and gets all of the model or nothing. `progress` gets the bytes done and their total,
/// and may cancel, which gives [`Error::Stopped`]. Returns that total.
pub fn convert(
    source: impl AsRef<Path>,
    out: impl AsRef<Path>,
    options: &LoadOptions,
    mut progress: impl FnMut(u64, u64) -> ControlFlow<()>,
) -> Result<u64> {
    convert_dyn(source.as_ref(), out.as_ref(), options, &mut progress)
}

fn convert_dyn(
    source: &Path,
    out: &Path,
    options: &LoadOptions,
    progress: &mut dyn FnMut(u64, u64) -> ControlFlow<()>,
) -> Result<u64> {
    let out = std::path::absolute(out).map_err(|error| Error::file(out, error))?;
    destination::check(&out)?;
    let scheme = options.quantization()?;
    let model = Model::lazy(source, &LoadOptions { bits: None, draft: DraftKind::Auto, ..options.clone() }, true)?;
    if !model.decoder().has_lm_head() {
        let problem = "an embedding model cannot be converted; to quantise it, give the bits when it is loaded";
        return Err(Error::Unsupported(problem.to_owned()));
    }
    let (tower, mut export) = (model.vision.export()?, models::family_of(&model.config)?.export);
    export.nests_config |= tower.is_some();
    let mut config = config::new(source, &model, &export, scheme)?;
    let mut text_files = TextFiles::new(source, options).export()?;
    let mut tensors = tensors(&merged(model.decoder(), scheme)?, &export, scheme, &config);
    if let Some(tower) = tower {
        config.extend(tower.config);
        let preprocessor = format!("{:#}\n", Value::from(tower.preprocessor));
        text_files.push((PREPROCESSOR_FILE.to_owned(), preprocessor.into_bytes()));
        tensors.extend(tower.tensors.into_iter().map(|tensor| vec![tensor]));
    }
    drop(model);

    destination::fill(&out, |folder| {
        write_json(&folder.join("config.json"), config.into())?;
        text_files.iter().try_for_each(|(name, bytes)| write(&folder.join(name), bytes))?;
        write_tensors(folder, tensors, progress)
    })
}

/// The decoder with its adapter added into the weights, and only then quantised.
fn merged(decoder: &Decoder, scheme: Option<Scheme>) -> Result<Decoder> {
    let mut decoder = decoder.clone();
    decoder.try_update(|_, layer: &mut Linear| {
        layer.merge_lora();
        Ok::<_, Error>(())
    })?;
    decoder.try_update(|layer, weight: &mut Weight| {
        if let Some(scheme) = scheme.filter(|scheme| scheme.changes(layer, weight)) {
            *weight = scheme.quantize(weight);
        }
        weight.check()
    })?;
    Ok(decoder)
}

/// The parameters, under the names that files give them.
fn tensors(decoder: &Decoder, export: &Export, scheme: Option<Scheme>, config: &Config) -> Vec<TensorGroup> {
    let (mut tensors, mut gate) = (Vec::new(), None);
    for (layer, weight) in decoder.find::<Weight>() {
        let stays_quantized =
            weight.quantized().is_some_and(|packed| Some(packed.format()) == scheme.map(Scheme::format));
        let weight = if stays_quantized { weight.clone() } else { weight.dense().into() };
        let parts = |layer: &str| parts_of(layer, &weight);
        tensors.push(match layer.split_once(".experts.") {
            None => parts(&layer),
            Some((mlp, name)) if scheme.is_some() => parts(&format!("{mlp}.switch_mlp.{name}")),
            Some((mlp, name)) if !export.fuses_experts => {
                let stack = weight.dense();
                (0..stack.dim(0)).map(|at| (format!("{mlp}.experts.{at}.{name}.weight"), stack.slice(s![at]))).collect()
            }
            Some((_, "gate_proj")) => {
                gate = Some(weight.dense());
                continue;
            }
            Some((mlp, name)) => match gate.take() {
                Some(gate) => vec![(format!("{mlp}.experts.gate_up_proj"), concatenate(&[gate, weight.dense()], 1))],
                None => vec![(format!("{mlp}.experts.{name}"), weight.dense())],
            },
        });
    }
    for (name, table) in decoder.find::<HostTable>() {
        for (shard, weight) in table.shards() {
            let layer = format!("{name}.{shard}");
            let packed = scheme.filter(|scheme| scheme.changes(&layer, &weight)).map(|scheme| scheme.quantize(&weight));
            tensors.push(parts_of(&layer, &packed.unwrap_or(weight)));
        }
    }
    let weight_parts = decoder.weight_parts();
    let others = decoder.parameters().into_iter().filter(|(name, _)| !weight_parts.contains(name));
    tensors.extend(others.map(|(name, array)| vec![(name, array.clone())]));
    if config.get("text_config").is_some() {
        for (name, _) in tensors.iter_mut().flatten() {
            *name = nested_name(name);
        }
    }
    let exported = |(name, array)| (export.tensor)(name, array, config);
    tensors.into_iter().map(|tensor| tensor.into_iter().flat_map(exported).collect()).collect()
}

fn parts_of(layer: &str, weight: &Weight) -> TensorGroup {
    weight.parameters().into_iter().map(|(part, array)| (format!("{layer}.{part}"), array.clone())).collect()
}

fn write_tensors(
    folder: &Path,
    tensors: Vec<TensorGroup>,
    progress: &mut dyn FnMut(u64, u64) -> ControlFlow<()>,
) -> Result<u64> {
    let (mut shards, mut room, mut total) = (Vec::<Vec<TensorGroup>>::new(), 0usize, 0);
    for tensor in tensors {
        if room == 0 {
            shards.push(Vec::new());
            room = SHARD_BYTES;
        }
        let bytes = crate::bytes::total(&arrays(&tensor));
        (room, total) = (room.saturating_sub(bytes as usize), total + bytes);
        let last = shards.len() - 1;
        shards[last].push(tensor);
    }

    let (count, mut done, mut index) = (shards.len(), 0, Object::new());
    for (number, shard) in (1..).zip(shards) {
        let file = if count == 1 { SINGLE_FILE.to_owned() } else { shard_name(number, count) };
        for tensor in &shard {
            eval(&arrays(tensor))?;
            done += crate::bytes::total(&arrays(tensor));
            if progress(done, total).is_break() {
                return Err(Error::Stopped);
            }
        }
        index.extend(shard.iter().flatten().map(|(name, _)| (name.clone(), file.as_str().into())));
        io::save_safetensors_with_metadata(folder.join(file), shard.into_iter().flatten(), [("format", "pt")])?;
    }
    if count > 1 {
        write_json(&folder.join(INDEX), json!({"metadata": {"total_size": total}, "weight_map": index}))?;
    }
    Ok(total)
}

fn arrays(tensor: &TensorGroup) -> Vec<&Array> {
    tensor.iter().map(|(_, array)| array).collect()
}

fn write_json(path: &Path, value: Value) -> Result<()> {
    write(path, format!("{value:#}\n").as_bytes())
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let attempt = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = fs::File::create_new(path)?;
        std::io::Write::write_all(&mut file, bytes).and_then(|()| file.sync_all())
    };
    attempt().map_err(|error| Error::file(path, error))
}
