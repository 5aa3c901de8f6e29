//! Reads an `adapter_config.json`. A setting passes only if it is known to give what PEFT gives.

use std::path::Path;

use fancy_regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::checkpoint::files::{self, Object};
use crate::checkpoint::{Config, layer_index};
use crate::{Error, Result};

/// The settings that are read here.
const HONOURED: [&str; 11] = [
    "peft_type",
    "init_lora_weights",
    "r",
    "rank_pattern",
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
];
/// Metadata, settings that affect only training, and those that only tune a feature which another turns on. Any other
/// setting must be off. Where `bias` or `modules_to_save` has an effect, the file has tensors that no layer takes,
/// which is an error.
const HARMLESS: [&str; 22] = [
    "auto_mapping",
    "base_model_name_or_path",
    "peft_version",
    "revision",
    "task_type",
    "unsloth_training_method",
    "unsloth_load_in_4bit",
    "inference_mode",
    "merge_weights",
    "runtime_config",
    "lora_dropout",
    "fan_in_fan_out",
    "bias",
    "modules_to_save",
    "ensure_weight_tying",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "loftq_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
];
/// The ways to initialise the factors that leave the base model's weights alone, besides `true` and `false`.
const SAFE_INITIALISATIONS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// PEFT's `r` and `lora_alpha`, for a config without them.
const DEFAULTS: [(&str, usize); 2] = [("r", 8), ("lora_alpha", 8)];

/// Which layers an adapter has factors for, and their ranks and scales. Layers go by the names in the adapter's file.
pub(super) struct LoraConfig {
    rank: PerLayer<usize>,
    alpha: PerLayer<f64>,
    use_rslora: bool,
    /// `None` leaves the choice to PEFT.
    targets: Option<Modules>,
    excluded: Option<Modules>,
    /// `layers_to_transform`: the decoder layers in which short target names apply, or none for all.
    layer_indices: Vec<usize>,
}

impl LoraConfig {
    pub fn read(path: &Path) -> Result<LoraConfig> {
        let fields = files::read_object(path)?.ok_or_else(|| files::missing(path))?;
        if fields.contains_key("lora_parameters") {
            let remedy = "merge it into its model with `mlx_lm.fuse`, and load the result";
            return Err(Error::file(path, format!("this adapter is in mlx-lm's format, not PEFT's; {remedy}")));
        }
        let config = check_supported(&fields).and_then(|()| LoraConfig::parse(&fields.into()));
        config.map_err(|error| error.in_file(path))
    }

    fn parse(config: &Config) -> Result<LoraConfig> {
        let config = config.with_defaults(&DEFAULTS);
        let all_linear = config.get("target_modules").is_some_and(|targets| targets == "all-linear");
        Ok(LoraConfig {
            rank: PerLayer::read(&config, "r", "rank_pattern")?,
            alpha: PerLayer::read(&config, "lora_alpha", "alpha_pattern")?,
            use_rslora: config.flag("use_rslora")?,
            targets: Modules::read(&config, "target_modules")?.filter(|_| !all_linear),
            excluded: Modules::read(&config, "exclude_modules")?,
            layer_indices: match config.get("layers_to_transform") {
                Some(Value::Array(_)) => config.required("layers_to_transform")?,
                _ => config.optional("layers_to_transform")?.into_iter().collect(),
            },
        })
    }

    /// Whether PEFT would give a layer factors. It ignores stored factors of any other layer.
    pub fn targets(&self, layer: &str) -> bool {
        let index = layer_index(layer);
        let is_in_layers =
            self.layer_indices.is_empty() || index.is_some_and(|index| self.layer_indices.contains(&index));
        let is_target = match &self.targets {
            None => true,
            Some(Modules::Names(names)) if !names.iter().any(|name| name == layer) && !is_in_layers => false,
            Some(targets) => targets.contains(layer),
        };
        is_target && !self.excluded.as_ref().is_some_and(|excluded| excluded.contains(layer))
    }

    pub fn rank(&self, layer: &str) -> usize {
        self.rank.of(layer)
    }

    /// What the product of a layer's factors is multiplied by.
    pub fn scale(&self, layer: &str) -> f64 {
        let rank = self.rank(layer) as f64;
        self.alpha.of(layer) / if self.use_rslora { rank.sqrt() } else { rank }
    }
}

fn check_supported(fields: &Object) -> Result<()> {
    let refuse = |field: &str, reason: &str| {
        Err(Error::config(field, format!("is {}, but {reason}", fields.get(field).unwrap_or(&Value::Null))))
    };
    let text = |field| fields.get(field).and_then(Value::as_str).map(str::to_lowercase);
    if text("peft_type").as_deref() != Some("lora") {
        return refuse("peft_type", "only plain LoRA is supported");
    }
    if text("init_lora_weights").is_some_and(|name| !SAFE_INITIALISATIONS.contains(&name.as_str())) {
        let remedy = "merge the adapter in PEFT, or save it there as plain LoRA";
        return refuse("init_lora_weights", &format!("that may have changed the base model's weights; {remedy}"));
    }
    let is_known = |field: &str| HONOURED.contains(&field) || HARMLESS.contains(&field);
    match fields.iter().find(|&(field, value)| !is_known(field) && !files::is_off(value)) {
        Some((field, _)) => refuse(field, "only the settings of plain LoRA are supported; remove it if it is a note"),
        None => Ok(()),
    }
}

/// A value, and the layers that have one of their own. The first pattern that matches counts.
struct PerLayer<T> {
    default: T,
    patterns: Vec<(Regex, T)>,
}

impl<T: Copy + DeserializeOwned> PerLayer<T> {
    fn read(config: &Config, field: &str, pattern_field: &str) -> Result<PerLayer<T>> {
        let entries: Object = config.optional(pattern_field)?.unwrap_or_default();
        let values = Config::from(entries.clone());
        let pattern = |layers: &String| {
            let regex = Regex::new(&format!(r"^(?:.*\.)?(?:{layers})$")).ok();
            let invalid = || Error::config(pattern_field, format!("has an invalid entry for `{layers}`"));
            regex.zip(values.required(layers).ok()).ok_or_else(invalid)
        };
        Ok(PerLayer { default: config.required(field)?, patterns: entries.keys().map(pattern).collect::<Result<_>>()? })
    }

    fn of(&self, layer: &str) -> T {
        let own = self.patterns.iter().find(|(pattern, _)| pattern.is_match(layer).unwrap_or(false));
        own.map_or(self.default, |&(_, value)| value)
    }
}

/// A choice of layers.
enum Modules {
    /// Matches a whole name.
    Pattern(Regex),
    /// Each is a whole name, or its last parts.
    Names(Vec<String>),
}

impl Modules {
    fn read(config: &Config, field: &str) -> Result<Option<Modules>> {
        let Some(Value::String(pattern)) = config.get(field) else {
            return Ok(config.optional(field)?.map(Modules::Names));
        };
        let regex = Regex::new(&format!("^(?:{pattern})$"));
        Ok(Some(Modules::Pattern(regex.map_err(|error| Error::config(field, format!("is no pattern: {error}")))?)))
    }

    fn contains(&self, layer: &str) -> bool {
        match self {
            Modules::Pattern(pattern) => pattern.is_match(layer).unwrap_or(false),
            Modules::Names(names) => names.iter().any(|name| layer == name || layer.ends_with(&format!(".{name}"))),
        }
    }
}
