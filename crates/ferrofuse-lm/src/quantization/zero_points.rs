//! Which layers of a compressed-tensors checkpoint must have zero points. Without them they would read as symmetric.

use std::collections::HashMap;

use fancy_regex::Regex;
use ferrofuse::DType;
use ferrofuse_nn::Weight;

use crate::checkpoint::{Config, nested_name};
use crate::{Error, Result};

/// One of the `targets` of a group: a layer's name, a pattern for such names, or a class such as `Linear`.
struct Target {
    text: String,
    pattern: Option<Regex>,
    is_asymmetric: bool,
}

impl Target {
    fn new(text: String, is_asymmetric: bool) -> Result<Target> {
        let compile = |pattern| {
            let regex = Regex::new(&format!("^(?:{pattern})"));
            regex.map_err(|error| Error::config("targets", format!("has `{text}`, which is no pattern: {error}")))
        };
        let pattern = text.strip_prefix("re:").map(compile).transpose()?;
        Ok(Target { text, pattern, is_asymmetric })
    }

    /// A multimodal model's config has the layer's name under one of two prefixes.
    fn names(&self, layer: &str) -> bool {
        [layer, &nested_name(layer), &format!("language_model.{layer}")].iter().any(|&name| match &self.pattern {
            Some(pattern) => pattern.is_match(name).unwrap_or(false),
            None => self.text == name,
        })
    }
}

/// Fails for a layer of integers that is in an asymmetric one of the `config_groups` and has no zero points.
pub(super) fn check(groups: &[Config], stored: &HashMap<String, Weight>) -> Result<()> {
    let (mut targets, mut are_all_asymmetric) = (Vec::new(), !groups.is_empty());
    for group in groups {
        let is_asymmetric = group.nested("weights")?.optional("symmetric")? == Some(false);
        are_all_asymmetric &= is_asymmetric;
        for text in group.optional("targets")?.unwrap_or(vec!["Linear".to_owned()]) {
            targets.push(Target::new(text, is_asymmetric)?);
        }
    }
    // The first match in this order decides, and a class only if no name or pattern matches.
    targets.sort_by_key(|target| (target.pattern.is_some(), target.text.clone()));
    let needs_zero_points = |layer: &str| {
        let class = if layer.ends_with("embed_tokens") { "Embedding" } else { "Linear" };
        let named = targets.iter().find(|target| target.names(layer));
        let target = named.or(targets.iter().find(|target| target.text == class));
        target.map_or(are_all_asymmetric, |target| target.is_asymmetric)
    };
    let of_integers = stored.iter().filter(|(_, words)| words.dtype() == DType::I32);
    let layers = of_integers.filter_map(|(name, _)| name.strip_suffix(".weight_packed"));
    let missing = layers
        .map(|layer| (layer, format!("{layer}.weight_zero_point")))
        .filter(|(layer, part)| !stored.contains_key(part) && needs_zero_points(layer));
    missing.min().map_or(Ok(()), |(_, part)| Err(Error::tensor(&part, "is missing from the checkpoint")))
}
