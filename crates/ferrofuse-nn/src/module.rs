//! The trait that gives each part of a model a name.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::Path;

use ferrofuse::{Array, Result, Tree};

use crate::parameters::{self, Parameters};
use crate::pretrained::{self, LoadReport};

/// A tree of arrays whose parts have names. Get it with `#[derive(Module)]`.
///
/// A parameter's name is the path of fields and list positions that leads to it, such as `layers.0.mlp.weight`. An
/// [`Array`] is itself a module, with no children.
pub trait Module: Tree + Any {
    /// Calls `f` with each direct child and its name. A child whose name is empty adds nothing to the path.
    fn children<'a>(&'a self, f: &mut dyn FnMut(&str, &'a dyn Module));

    /// As [`Module::children`], to change them.
    fn children_mut(&mut self, f: &mut dyn FnMut(&str, &mut dyn Module));

    /// Whether optimizers skip this part, as they do a [`Frozen`](crate::Frozen) one.
    fn is_frozen(&self) -> bool {
        false
    }

    /// Every parameter with its name, in the order of the fields.
    fn parameters(&self) -> Vec<(String, &Array)>
    where
        Self: Sized,
    {
        self.find()
    }

    /// Every part of type `T` with its name, such as each [`Linear`](crate::Linear).
    fn find<T: Module>(&self) -> Vec<(String, &T)>
    where
        Self: Sized,
    {
        find(self)
    }

    /// Calls `f` with every part of type `T` and its name, until it fails. With `T = Array` it sets parameters.
    fn try_update<T: Module, E>(&mut self, mut f: impl FnMut(&str, &mut T) -> Result<(), E>) -> Result<(), E>
    where
        Self: Sized,
    {
        let mut outcome = Ok(());
        walk_mut(self, "", &mut |name, part| {
            if let (Ok(()), Some(part)) = (&outcome, part.downcast_mut()) {
                outcome = f(name, part);
            }
        });
        outcome
    }

    /// The parameters that training changes: floats outside any [`Frozen`](crate::Frozen) part.
    ///
    /// To freeze more by name, [`retain`](BTreeMap::retain) the others and train those through [`Module::with`].
    fn trainable(&self) -> Parameters
    where
        Self: Sized,
    {
        parameters::trainable(self)
    }

    /// Replaces the parameters of these names, keeping each one's type. After an error nothing has changed.
    fn update(&mut self, parameters: &Parameters) -> Result<()>
    where
        Self: Sized,
    {
        parameters::update(self, parameters)
    }

    /// A copy with the parameters of these names replaced. If they do not fit, each of its arrays holds the error.
    ///
    /// The gradient of `|chosen| loss(&model.with(chosen))` costs nothing for the parameters that were not chosen.
    fn with(&self, parameters: &Parameters) -> Self
    where
        Self: Clone,
    {
        let mut copy = self.clone();
        match Module::update(&mut copy, parameters) {
            Ok(()) => copy,
            Err(error) => copy.map_arrays(|_| Array::failed(error.clone())),
        }
    }

    /// Writes every parameter to a safetensors file, whose metadata names the format of each quantised weight.
    fn save(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        parameters::save(self, path.as_ref())
    }

    /// Reads every parameter from a safetensors file that holds just those. After an error nothing has changed.
    fn load(&mut self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        parameters::load(self, path.as_ref())
    }

    /// Reads the parameters that a PyTorch checkpoint has, and reports missing and unexpected names.
    ///
    /// `path` is a safetensors file, or a folder with `model.safetensors` or its shards. Each tensor takes its
    /// parameter's type and device. Convolution weights become channels-last, `in_proj_weight` and `in_proj_bias` are split,
    /// and `num_batches_tracked` is dropped. A shape that does not fit is an error, after which nothing has changed.
    fn load_pretrained(&mut self, path: impl AsRef<Path>) -> Result<LoadReport>
    where
        Self: Sized,
    {
        self.load_pretrained_with(path, |name, tensor| Some((name.to_owned(), tensor)))
    }

    /// [`Module::load_pretrained`], where `adapt` first renames or changes each tensor, or drops it by giving `None`.
    fn load_pretrained_with(
        &mut self,
        path: impl AsRef<Path>,
        mut adapt: impl FnMut(&str, Array) -> Option<(String, Array)>,
    ) -> Result<LoadReport>
    where
        Self: Sized,
    {
        pretrained::load(self, path.as_ref(), &mut adapt)
    }
}

/// [`Module::find`] for a module of any type, so that its callers need not be generic.
pub(crate) fn find<T: Module>(module: &dyn Module) -> Vec<(String, &T)> {
    let mut found = Vec::new();
    walk(module, "", &mut |name, part| {
        if let Some(part) = part.downcast_ref() {
            found.push((name.to_owned(), part));
        }
    });
    found
}

fn walk<'a>(module: &'a dyn Module, path: &str, f: &mut dyn FnMut(&str, &'a dyn Any)) {
    f(path, module);
    module.children(&mut |name, child| walk(child, &join(path, name), f));
}

pub(crate) fn walk_mut(module: &mut dyn Module, path: &str, f: &mut dyn FnMut(&str, &mut dyn Any)) {
    f(path, &mut *module);
    module.children_mut(&mut |name, child| walk_mut(child, &join(path, name), f));
}

pub(crate) fn join(path: &str, name: &str) -> String {
    let dot = if path.is_empty() || name.is_empty() { "" } else { "." };
    [path, dot, name].concat()
}

impl Module for Array {
    fn children<'a>(&'a self, _: &mut dyn FnMut(&str, &'a dyn Module)) {}

    fn children_mut(&mut self, _: &mut dyn FnMut(&str, &mut dyn Module)) {}
}

impl<T: Module> Module for Option<T> {
    fn children<'a>(&'a self, f: &mut dyn FnMut(&str, &'a dyn Module)) {
        self.iter().for_each(|inner| f("", inner));
    }

    fn children_mut(&mut self, f: &mut dyn FnMut(&str, &mut dyn Module)) {
        self.iter_mut().for_each(|inner| f("", inner));
    }
}

impl<T: Module> Module for Box<T> {
    fn children<'a>(&'a self, f: &mut dyn FnMut(&str, &'a dyn Module)) {
        f("", &**self);
    }

    fn children_mut(&mut self, f: &mut dyn FnMut(&str, &mut dyn Module)) {
        f("", &mut **self);
    }
}

impl<T: Module> Module for Vec<T> {
    fn children<'a>(&'a self, f: &mut dyn FnMut(&str, &'a dyn Module)) {
        self.iter().enumerate().for_each(|(position, item)| f(&position.to_string(), item));
    }

    fn children_mut(&mut self, f: &mut dyn FnMut(&str, &mut dyn Module)) {
        self.iter_mut().enumerate().for_each(|(position, item)| f(&position.to_string(), item));
    }
}

impl<T: Module> Module for BTreeMap<String, T> {
    fn children<'a>(&'a self, f: &mut dyn FnMut(&str, &'a dyn Module)) {
        self.iter().for_each(|(name, item)| f(name, item));
    }

    fn children_mut(&mut self, f: &mut dyn FnMut(&str, &mut dyn Module)) {
        self.iter_mut().for_each(|(name, item)| f(name, item));
    }
}
