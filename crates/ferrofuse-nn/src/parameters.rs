//! A module's parameters by name: choosing those that train, replacing them, and loading them.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::Path;

use ferrofuse::{Array, Error, ErrorKind, Result, Tree, io};

use crate::module::{find, join, walk_mut};
use crate::numbers::require;
use crate::{Module, Weight};

/// Arrays under the names that they have in a module. It is a module itself, so it can be trained and saved.
pub type Parameters = BTreeMap<String, Array>;

/// A part of a module that is saved and loaded under its usual names, but that optimizers skip.
#[derive(Clone, Debug, Tree)]
pub struct Frozen<M>(pub M);

impl<M: Module> Module for Frozen<M> {
    fn children<'a>(&'a self, f: &mut dyn FnMut(&str, &'a dyn Module)) {
        f("", &self.0);
    }

    fn children_mut(&mut self, f: &mut dyn FnMut(&str, &mut dyn Module)) {
        f("", &mut self.0);
    }

    fn is_frozen(&self) -> bool {
        true
    }
}

impl<M> Deref for Frozen<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.0
    }
}

impl<M> DerefMut for Frozen<M> {
    fn deref_mut(&mut self) -> &mut M {
        &mut self.0
    }
}

/// An array that a saved module may lack. It then keeps its value.
#[derive(Clone, Debug, Module)]
pub(crate) struct Optional(pub Array);

pub(crate) fn trainable(module: &dyn Module) -> Parameters {
    let mut found = Parameters::new();
    collect_trainable(module, "", &mut found);
    found
}

fn collect_trainable(module: &dyn Module, path: &str, found: &mut Parameters) {
    if let Some(array) = (module as &dyn Any).downcast_ref::<Array>().filter(|array| array.dtype().is_float()) {
        found.insert(path.to_owned(), array.clone());
    }
    if !module.is_frozen() {
        module.children(&mut |name, child| collect_trainable(child, &join(path, name), found));
    }
}

/// Every array of a module, trainable or not.
pub(crate) fn by_name(module: &dyn Module) -> Parameters {
    let mut found = Parameters::new();
    for (name, array) in find::<Array>(module) {
        found.insert(name, array.clone());
    }
    found
}

pub(crate) fn update(module: &mut dyn Module, parameters: &Parameters) -> Result<()> {
    let current = by_name(module);
    for (name, new) in parameters {
        let unknown = || Error::new(ErrorKind::Value, format!("the module has no parameter `{name}`"));
        check_fit(name, current.get(name).ok_or_else(unknown)?, new)?;
    }
    walk_mut(module, "", &mut |name, part| {
        if let (Some(old), Some(new)) = (part.downcast_mut::<Array>(), parameters.get(name)) {
            *old = new.to(old.device()).astype(old.dtype());
        }
    });
    Ok(())
}

/// Checks that `new` has the shape of the parameter `old`, and that neither has failed.
pub(crate) fn check_fit(name: &str, old: &Array, new: &Array) -> Result<()> {
    old.check().and(new.check())?;
    check_shape(name, old.shape(), new.shape())
}

pub(crate) fn check_shape(name: &str, wanted: &[usize], given: &[usize]) -> Result<()> {
    require(wanted == given, ErrorKind::Shape, || format!("`{name}` has the shape {wanted:?}, but {given:?} was given"))
}

/// The format of each quantised weight, by the name of its data. The shapes alone do not tell some formats apart.
fn formats(module: &dyn Module) -> BTreeMap<String, String> {
    let weights = find::<Weight>(module).into_iter();
    weights.filter_map(|(path, weight)| Some((join(&path, "weight"), weight.format_name()?))).collect()
}

pub(crate) fn save(module: &dyn Module, path: &Path) -> Result<()> {
    io::save_safetensors_with_metadata(path, find::<Array>(module), formats(module))
}

pub(crate) fn load(module: &mut dyn Module, path: &Path) -> Result<()> {
    let (stored, metadata) = io::load_safetensors_with_metadata(path)?;
    check_stored(module, &stored, &metadata)
        .and_then(|()| update(module, &stored))
        .map_err(|error| in_file(path, &error))
}

/// Checks that a file has every parameter that is not [`Optional`], and each quantised weight in the module's format.
fn check_stored(module: &dyn Module, stored: &Parameters, metadata: &BTreeMap<String, String>) -> Result<()> {
    let optional = find::<Optional>(module);
    for (name, _) in find::<Array>(module) {
        let is_optional = optional.iter().any(|(path, _)| *path == name);
        require(is_optional || stored.contains_key(&name), ErrorKind::Value, || format!("`{name}` is missing"))?;
    }
    for (name, format) in formats(module) {
        let saved = metadata.get(&name).unwrap_or(&format);
        require(*saved == format, ErrorKind::Value, || format!("`{name}` is packed as {saved}, not as {format}"))?;
    }
    Ok(())
}

/// The error with the name of the file that caused it.
pub(crate) fn in_file(path: &Path, error: &Error) -> Error {
    Error::new(error.kind(), format!("{}: {error}", path.display()))
}
