//! Where a model keeps its vision tower: in its checkpoint, or in an `mmproj` file.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ferrofuse::{DType, Device, io};
use ferrofuse_nn::Weight;

use super::{mmproj, no_tower};
use crate::architecture::{VisionLayout, VisionTower};
use crate::checkpoint::files::read_object;
use crate::checkpoint::{Config, shards};
use crate::gguf::{self, GgufFile};
use crate::quantization::QuantMethod;
use crate::tensors::Tensors;
use crate::{Error, LoadOptions, Result, adapter, source};

pub(crate) const PREPROCESSOR_FILE: &str = "preprocessor_config.json";
/// The newer file, which nests that config as `image_processor` and takes precedence.
const PROCESSOR_FILE: &str = "processor_config.json";
pub(crate) const PREPROCESSOR_FILES: [&str; 2] = [PREPROCESSOR_FILE, PROCESSOR_FILE];

pub(super) struct TowerFiles {
    /// A checkpoint's folder, or an `mmproj` file.
    path: PathBuf,
    /// The `vision_config`.
    pub config: Config,
    pub preprocessor: Config,
    /// The file that an error in the preprocessor's config names.
    pub preprocessor_path: PathBuf,
    /// The config's `image_token_id`.
    pub placeholder: Option<u32>,
}

impl TowerFiles {
    /// `hidden_size` is the text model's.
    pub fn find(model: &Path, layout: &VisionLayout, options: &LoadOptions, hidden_size: usize) -> Result<TowerFiles> {
        if let Some(adapter) = &options.adapter {
            check_adapter(adapter, layout)?;
        }
        let mut files = match &options.mmproj {
            Some(path) => TowerFiles::of_mmproj(path.clone(), layout)?,
            None if gguf::is_file(model) => TowerFiles::of_mmproj(mmproj::find(model, layout, hidden_size)?, layout)?,
            None => TowerFiles::of_checkpoint(model, options.random_weights)?,
        };
        let stored = std::mem::replace(&mut files.preprocessor, (layout.preprocessor)(&files.config)?);
        files.preprocessor.extend(stored);
        Ok(files)
    }

    fn of_checkpoint(folder: &Path, random_weights: bool) -> Result<TowerFiles> {
        let read = |name: &str| Ok::<_, Error>(Config::from(read_object(&folder.join(name))?.unwrap_or_default()));
        let whole = read("config.json")?;
        if whole.get("vision_config").is_none() && !random_weights {
            return Err(no_tower("its config has no `vision_config`"));
        }
        let (name, preprocessor) = match read(PROCESSOR_FILE)?.nested("image_processor")? {
            nested if nested.fields().is_empty() => (PREPROCESSOR_FILE, read(PREPROCESSOR_FILE)?),
            nested => (PROCESSOR_FILE, nested),
        };
        Ok(TowerFiles {
            path: folder.to_owned(),
            config: whole.nested("vision_config")?,
            preprocessor,
            preprocessor_path: folder.join(name),
            placeholder: whole.optional("image_token_id")?,
        })
    }

    fn of_mmproj(path: PathBuf, layout: &VisionLayout) -> Result<TowerFiles> {
        let preprocessor = mmproj::preprocessor(&path, layout)?;
        let config = (layout.mmproj_config)(&GgufFile::open(&path)?)?;
        Ok(TowerFiles { preprocessor_path: path.clone(), path, config, preprocessor, placeholder: None })
    }

    /// The tower with zeros for its parameters.
    pub fn build(&self, layout: &VisionLayout, hidden_size: usize, dtype: DType) -> Result<Box<dyn VisionTower>> {
        (layout.build)(&self.config, hidden_size, dtype).map_err(|error| match error {
            Error::Config { field, problem } => Error::config(&format!("vision_config.{field}"), problem),
            other => other,
        })
    }

    /// Maps the tower's tensors on the current device, under the names of its parameters.
    pub fn tensors(&self, layout: &VisionLayout) -> Result<Tensors> {
        if gguf::is_file(&self.path) {
            let io::Gguf { arrays, quantized, .. } = io::load_gguf(&self.path)?;
            let dense = arrays.into_iter().map(|(name, array)| (name, Weight::from(array)));
            let stored = dense.chain(quantized.into_iter().map(|(name, packed)| (name, packed.into()))).collect();
            let mut tensors = Tensors::new(stored, QuantMethod::of(&Config::default())?, "", false);
            (layout.sanitize_mmproj)(&mut tensors)?;
            return Ok(tensors);
        }
        let config = source::config(&self.path)?;
        let method = QuantMethod::of(&config)?;
        let all = shards::read(&self.path, &config, method.has_float8())?.into_iter();
        let own = all.filter_map(|(name, tensor)| Some((within_tower(&name, layout)?.to_owned(), tensor)));
        let stored: HashMap<String, Weight> = own.collect();
        if stored.is_empty() {
            return Err(no_tower("its checkpoint holds the text model alone"));
        }
        let mut tensors = Tensors::new(stored, method, "", false);
        (layout.sanitize)(&mut tensors);
        Ok(tensors)
    }
}

/// The rest of a tensor's name, if it is part of the tower.
fn within_tower<'a>(name: &'a str, layout: &VisionLayout) -> Option<&'a str> {
    layout.modules.iter().find_map(|module| Some(name.split_once(&format!("{module}."))?.1))
}

/// Only the text model is adapted, so an adapter that has trained the tower too would see images wrongly.
fn check_adapter(folder: &Path, layout: &VisionLayout) -> Result<()> {
    for (name, tensor) in Device::cpu().scope(|| io::load_safetensors(folder.join(adapter::WEIGHTS_FILE)))? {
        // The first factor is random from the start, and has no effect while the second is zero.
        let may_change = within_tower(&name, layout).is_some_and(|name| !name.contains("lora_A"));
        if may_change && tensor.not_equal(0).flatten().any(0).item::<bool>()? {
            let problem = "the adapter changes the vision tower, which is not supported; merge it with PEFT for images";
            return Err(Error::Unsupported(problem.to_owned()));
        }
    }
    Ok(())
}
