//! A module under the names that another family gives its fields.

use std::ops::{Deref, DerefMut};

use ferrofuse::Tree;
use ferrofuse_nn::Module;

/// A module whose own fields have other names, in checkpoints and in adapters alike.
#[derive(Clone, Tree)]
pub struct Renamed<M> {
    module: M,
    #[tree(setting)]
    names: &'static [(&'static str, &'static str)],
}

impl<M> Renamed<M> {
    /// `names` pairs fields with what they are called instead. Other fields keep their names.
    pub fn new(module: M, names: &'static [(&'static str, &'static str)]) -> Renamed<M> {
        Renamed { module, names }
    }
}

impl<M> Deref for Renamed<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.module
    }
}

impl<M> DerefMut for Renamed<M> {
    fn deref_mut(&mut self) -> &mut M {
        &mut self.module
    }
}

impl<M: Module> Module for Renamed<M> {
    fn children<'a>(&'a self, f: &mut dyn FnMut(&str, &'a dyn Module)) {
        self.module.children(&mut |field, child| f(name_of(field, self.names), child));
    }

    fn children_mut(&mut self, f: &mut dyn FnMut(&str, &mut dyn Module)) {
        self.module.children_mut(&mut |field, child| f(name_of(field, self.names), child));
    }
}

fn name_of<'a>(field: &'a str, names: &[(&str, &'a str)]) -> &'a str {
    names.iter().find(|(own, _)| *own == field).map_or(field, |(_, name)| name)
}
