//! A model's support for images: finds its vision tower, loads that when it is first needed, and places images in
//! prompts.

mod files;
pub(crate) mod mmproj;
mod placed;
mod preprocessor;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use ferrofuse::{Array, Arrays, DType, Device, Tree, async_eval};
use ferrofuse_nn::{Module, Weight};

pub(crate) use self::files::PREPROCESSOR_FILE;
#[cfg(feature = "hub")]
pub(crate) use self::files::PREPROCESSOR_FILES;
use self::files::TowerFiles;
pub use self::placed::PlacedImage;
pub(crate) use self::placed::check_places;
use self::preprocessor::Preprocessor;
use crate::architecture::{Family, VisionLayout, VisionTower};
use crate::checkpoint::Config;
use crate::checkpoint::files::is_mmproj_name;
use crate::file_version::FileVersion;
use crate::{Error, LoadOptions, Result, Tokenizer, random_weights};

const NO_TOWER: &str = "this model has no vision tower, so it takes no images";

/// Reads nothing until it is asked to, so a fault in the tower's files does not affect text.
pub(crate) struct Vision {
    model: PathBuf,
    family: Family,
    options: LoadOptions,
    device: Device,
    dtype: DType,
    /// That of the text model.
    hidden_size: usize,
    /// The files that the tower may come from, as they were when the model was loaded.
    versions: Vec<(PathBuf, Option<FileVersion>)>,
    setup: Mutex<Option<Arc<Setup>>>,
    tower: Mutex<Option<Arc<Box<dyn VisionTower>>>>,
}

/// What is known without the weights.
struct Setup {
    layout: VisionLayout,
    files: TowerFiles,
    preprocessor: Preprocessor,
}

/// What a converted folder needs for images.
pub(crate) struct ExportedTower {
    /// Fields of `config.json`.
    pub config: Config,
    /// The fields of [`PREPROCESSOR_FILE`].
    pub preprocessor: Config,
    pub tensors: Vec<(String, Array)>,
}

impl Vision {
    pub fn new(
        model: &Path,
        family: Family,
        options: &LoadOptions,
        device: &Device,
        dtype: DType,
        hidden_size: usize,
    ) -> Self {
        let files = if family.vision.is_some() && options.images { possible_files(model, options) } else { Vec::new() };
        let versions = files.into_iter().map(|file| (file.clone(), FileVersion::of(&file))).collect();
        Vision {
            model: model.to_owned(),
            family,
            options: options.clone(),
            device: device.clone(),
            dtype,
            hidden_size,
            versions,
            setup: Mutex::new(None),
            tower: Mutex::new(None),
        }
    }

    /// Says why the model takes no images, as far as that is known without its weights.
    pub fn check(&self) -> Result<()> {
        self.setup().map(drop)
    }

    /// The token that stands for an image.
    pub fn placeholder(&self, tokenizer: &Tokenizer) -> Result<u32> {
        let Setup { layout, files, .. } = &*self.setup()?;
        let missing =
            || Error::Unsupported(format!("the tokenizer has no {} to stand for an image", layout.image_token));
        files.placeholder.or_else(|| tokenizer.token_id(layout.image_token)).ok_or_else(missing)
    }

    /// Starts to compute an image's embeddings, `[tokens, hidden_size]`.
    pub fn encode(&self, image: &PlacedImage) -> Result<Array> {
        let tower = self.tower()?;
        self.device.scope(|| {
            let embeddings = tower.forward(&image.pixel_values()?);
            async_eval(&embeddings)?;
            Ok(embeddings)
        })
    }

    /// The tower with dense weights, unless the model has none that can be used.
    pub fn export(&self) -> Result<Option<ExportedTower>> {
        let export = || {
            let setup = self.setup()?;
            let mut tower = self.device.scope(|| self.lazy_tower(&setup))?;
            tower.try_update(|_, weight: &mut Weight| {
                *weight = weight.dense().into();
                weight.check()
            })?;
            let stored =
                |(name, array): (String, &Array)| (format!("model.{}.{name}", setup.layout.modules[0]), array.clone());
            let mut config = Config::default();
            config.set("vision_config", setup.files.config.clone());
            let placeholder =
                setup.files.placeholder.or_else(|| self.placeholder(&Tokenizer::load(&self.model).ok()?).ok());
            if let Some(token) = placeholder {
                config.set("image_token_id", token);
            }
            let preprocessor = setup.files.preprocessor.clone();
            Ok(ExportedTower { config, preprocessor, tensors: tower.parameters().into_iter().map(stored).collect() })
        };
        match export() {
            Err(Error::Unsupported(why)) => {
                if self.options.images && !why.starts_with(NO_TOWER) {
                    tracing::warn!("the vision tower is left out: {why}");
                }
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    fn setup(&self) -> Result<Arc<Setup>> {
        once(&self.setup, || {
            if !self.options.images {
                return Err(Error::Unsupported("this model was loaded without images".to_owned()));
            }
            let kind = self.family.model_type;
            let layout =
                self.family.vision.ok_or_else(|| no_tower(format!("none is supported for the type `{kind}`")))?;
            let files = TowerFiles::find(&self.model, &layout, &self.options, self.hidden_size);
            let files = self.check_unchanged().and(files)?;
            let side = self.device.scope(|| files.build(&layout, self.hidden_size, self.dtype))?.merged_patch_size();
            let preprocessor = Preprocessor::read(&files.preprocessor, side, self.options.max_image_tokens);
            Ok(Setup {
                layout,
                preprocessor: preprocessor.map_err(|error| error.in_file(&files.preprocessor_path))?,
                files,
            })
        })
    }

    /// The tower with its weights on the device.
    fn tower(&self) -> Result<Arc<Box<dyn VisionTower>>> {
        once(&self.tower, || {
            let tower = self.device.scope(|| self.lazy_tower(&*self.setup()?));
            let tower = self.check_unchanged().and(tower)?;
            if tower.out_hidden_size() != self.hidden_size {
                let (own, wanted) = (tower.out_hidden_size(), self.hidden_size);
                return Err(Error::Unsupported(format!(
                    "the vision tower has an output size of {own}, and the model a hidden size of {wanted}"
                )));
            }
            // One at a time, so that what a weight was converted from is freed at once.
            tower.arrays().into_iter().try_for_each(async_eval)?;
            self.check_unchanged().map(|()| tower)
        })
    }

    /// A tower from other files than the model's would change replies silently.
    fn check_unchanged(&self) -> Result<()> {
        match self.versions.iter().find(|(file, version)| FileVersion::of(file) != *version) {
            Some((file, _)) => {
                Err(Error::file(file, "it has changed since the model was loaded; load that again for images"))
            }
            None => Ok(()),
        }
    }

    /// A tower whose parameters are still lazy.
    fn lazy_tower(&self, Setup { layout, files, .. }: &Setup) -> Result<Box<dyn VisionTower>> {
        let mut tower = files.build(layout, self.hidden_size, self.dtype)?;
        if self.options.random_weights {
            let mut seed = 0;
            tower.visit_mut(&mut |array| {
                seed += 1;
                *array = random_weights::array_like(array, seed);
            });
            return Ok(tower);
        }
        let (mut tensors, mut weight_parts) = (files.tensors(layout)?, Vec::new());
        tower.try_update(|layer, weight: &mut Weight| {
            *weight = tensors.weight(layer, &weight.shape())?.astype(self.dtype);
            weight_parts.extend(weight.parameters().into_iter().map(|(part, _)| format!("{layer}.{part}")));
            Ok::<_, Error>(())
        })?;
        tower.try_update(|name, parameter: &mut Array| {
            if !weight_parts.iter().any(|part| part == name) {
                *parameter = tensors.parameter(name, parameter)?;
            }
            Ok::<_, Error>(())
        })?;
        tensors.finish().map(|()| tower)
    }
}

/// The weights and settings in a model's folder, or the `mmproj` files near a GGUF file.
fn possible_files(model: &Path, options: &LoadOptions) -> Vec<PathBuf> {
    let model = std::path::absolute(model).unwrap_or_else(|_| model.to_owned());
    let is_folder = model.is_dir();
    let folders: Vec<&Path> = if is_folder { vec![&model] } else { model.ancestors().skip(1).take(2).collect() };
    let may_hold_tower = |name: &str| {
        if !is_folder {
            return is_mmproj_name(name);
        }
        name.ends_with(".safetensors") || name == "config.json" || files::PREPROCESSOR_FILES.contains(&name)
    };
    let mut found = Vec::new();
    for folder in folders {
        let Ok(entries) = folder.read_dir() else { continue };
        for entry in entries.flatten() {
            if may_hold_tower(&entry.file_name().to_string_lossy()) {
                found.push(entry.path());
            }
        }
    }
    found.extend(options.mmproj.clone());
    found
}

/// Caches the first result of `make` that is no error.
fn once<T>(kept: &Mutex<Option<Arc<T>>>, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
    let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
    match &*kept {
        Some(value) => Ok(value.clone()),
        None => Ok(kept.insert(Arc::new(make()?)).clone()),
    }
}

fn no_tower(why: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("{NO_TOWER}: {why}"))
}
