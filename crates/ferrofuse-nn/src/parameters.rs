//! A module's parameters by name: choosing those that train, replacing them, and loading them.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::Path;

use ferrofuse::{Array, Error, ErrorKind, Result, Tree, io};

use crate::module::join;
use crate::numbers::require;
use crate::{Module, Weight};

/// Arrays under the names that they have in a module. It is a module itself, so it can be trained and saved.
pub type Parameters = BTreeMap<String, Array>;

/// A part of a module that is saved and loaded under its usual names, but that optimizers leave alone.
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

pub(crate) fn collect_trainable(module: &dyn Module, path: &str, found: &mut Parameters) {
    if let Some(array) = (module as &dyn Any).downcast_ref::<Array>().filter(|array| array.dtype().is_float()) {
        found.insert(path.to_owned(), array.clone());
    }
    if !module.is_frozen() {
        module.children(&mut |name, child| collect_trainable(child, &join(path, name), found));
    }
}

pub(crate) fn update(module: &mut impl Module, parameters: &Parameters) -> Result<()> {
    let own: BTreeMap<String, &Array> = module.parameters().into_iter().collect();
    for (name, new) in parameters {
        let unknown = || Error::new(ErrorKind::Value, format!("the module has no parameter `{name}`"));
        check_fit(name, own.get(name).ok_or_else(unknown)?, new)?;
    }
    module.try_update(|name, old: &mut Array| {
        if let Some(new) = parameters.get(name) {
            *old = new.to(old.device()).astype(old.dtype());
        }
        Ok(())
    })
}

/// Checks that `new` has the shape of the parameter `old`, and that neither has failed.
pub(crate) fn check_fit(name: &str, old: &Array, new: &Array) -> Result<()> {
    old.check().and(new.check())?;
    check_shape(name, old.shape(), new.shape())
}

pub(crate) fn check_shape(name: &str, wanted: &[usize], given: &[usize]) -> Result<()> {
    require(wanted == given, ErrorKind::Shape, || format!("`{name}` has the shape {wanted:?}, but {given:?} was given"))
}

/// The packing of each quantised weight, by the name of its data. Some formats have the same shapes.
pub(crate) fn packings(module: &impl Module) -> BTreeMap<String, String> {
    let weights = module.find::<Weight>().into_iter();
    weights.filter_map(|(path, weight)| Some((join(&path, "weight"), weight.packing()?))).collect()
}

pub(crate) fn load(module: &mut impl Module, path: &Path) -> Result<()> {
    let (stored, metadata) = io::load_safetensors_with_metadata(path)?;
    let is_packed_alike = |(name, own): (String, String)| {
        let saved = metadata.get(&name).unwrap_or(&own);
        require(*saved == own, ErrorKind::Value, || format!("`{name}` is packed as {saved}, not as {own}"))
    };
    let optional = module.find::<Optional>();
    let is_stored = |name: &String| {
        let is_there = stored.contains_key(name) || optional.iter().any(|(path, _)| path == name);
        require(is_there, ErrorKind::Value, || format!("`{name}` is missing"))
    };
    let complete = module.parameters().iter().try_for_each(|(name, _)| is_stored(name));
    let alike = packings(module).into_iter().try_for_each(is_packed_alike);
    complete.and(alike).and_then(|()| update(module, &stored)).map_err(|error| in_file(path, &error))
}

/// The error with the name of the file that caused it.
pub(crate) fn in_file(path: &Path, error: &Error) -> Error {
    Error::new(error.kind(), format!("{}: {error}", path.display()))
}
