//! Trees: nested containers of arrays, like the pytrees of JAX, which
//! evaluation and the transforms take as a whole.

use std::collections::{BTreeMap, HashMap};
use std::hash::{Hash, Hasher};

use crate::Array;

/// Something that holds arrays: an array, or a tuple, list, option, map or module of them, or a reference to one.
pub trait Arrays {
    /// Calls `f` with each array, always in the same order.
    fn visit<'a>(&'a self, f: &mut dyn FnMut(&'a Array));

    /// Feeds `state` whatever tells two values of this type apart besides their arrays, such as lengths and keys.
    /// A compiled function traces again when this changes, so a flag or a number that is left out goes unnoticed.
    fn structure(&self, state: &mut dyn Hasher);

    /// The arrays, in the order of [`Arrays::visit`].
    fn arrays(&self) -> Vec<&Array> {
        let mut arrays = Vec::new();
        self.visit(&mut |array| arrays.push(array));
        arrays
    }
}

/// [`Arrays`] that are owned, and so can be replaced. Derive it for a struct with `#[derive(Tree)]`.
pub trait Tree: Arrays {
    /// Calls `f` with each array, in the order of [`Arrays::visit`].
    fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Array));

    /// A copy with `f` applied to each array.
    fn map_arrays(&self, mut f: impl FnMut(&Array) -> Array) -> Self
    where
        Self: Clone,
    {
        let mut mapped = self.clone();
        mapped.visit_mut(&mut |array| *array = f(array));
        mapped
    }
}

/// The arrays of a tree as the evaluator and the transforms take them: a complex one as its pairs.
pub(crate) fn lowered(tree: &(impl Arrays + ?Sized)) -> Vec<&Array> {
    tree.arrays().into_iter().map(Array::lowered).collect()
}

impl Arrays for Array {
    fn visit<'a>(&'a self, f: &mut dyn FnMut(&'a Array)) {
        f(self);
    }

    fn structure(&self, _: &mut dyn Hasher) {}
}

impl Tree for Array {
    fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Array)) {
        f(self);
    }
}

macro_rules! pointers {
    ($trait:ident: $($pointer:ty),+) => {$(
        impl<T: $trait + ?Sized> $trait for $pointer {
            pointers!(@$trait);
        }
    )+};
    (@Arrays) => {
        fn visit<'a>(&'a self, f: &mut dyn FnMut(&'a Array)) {
            (**self).visit(f);
        }

        fn structure(&self, state: &mut dyn Hasher) {
            (**self).structure(state);
        }
    };
    (@Tree) => {
        fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Array)) {
            (**self).visit_mut(f);
        }
    };
}

pointers!(Arrays: &T, &mut T, Box<T>);
pointers!(Tree: &mut T, Box<T>);

macro_rules! sequences {
    ($([$($generics:tt)*] $sequence:ty;)+) => {$(
        impl<T: Arrays, $($generics)*> Arrays for $sequence {
            fn visit<'a>(&'a self, f: &mut dyn FnMut(&'a Array)) {
                self.iter().for_each(|item| item.visit(f));
            }

            fn structure(&self, state: &mut dyn Hasher) {
                state.write_usize(self.iter().len());
                self.iter().for_each(|item| item.structure(state));
            }
        }

        impl<T: Tree, $($generics)*> Tree for $sequence {
            fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Array)) {
                self.iter_mut().for_each(|item| item.visit_mut(f));
            }
        }
    )+};
}

sequences! {
    [] [T];
    [const N: usize] [T; N];
    [] Vec<T>;
    [] Option<T>;
}

fn by_key<'a, K: Ord + 'a, V>(entries: impl Iterator<Item = (&'a K, V)>) -> impl Iterator<Item = (&'a K, V)> {
    let mut entries: Vec<_> = entries.collect();
    entries.sort_unstable_by_key(|&(key, _)| key);
    entries.into_iter()
}

/// `$in_order` turns an iterator over a map into one in the order of the keys.
macro_rules! maps {
    ($([$($generics:tt)*] $map:ty, $in_order:path;)+) => {$(
        /// Visited in the order of the keys.
        impl<K: Ord + Hash, T: Arrays, $($generics)*> Arrays for $map {
            fn visit<'a>(&'a self, f: &mut dyn FnMut(&'a Array)) {
                $in_order(self.iter()).for_each(|(_, item)| item.visit(f));
            }

            fn structure(&self, mut state: &mut dyn Hasher) {
                state.write_usize(self.len());
                for (key, item) in $in_order(self.iter()) {
                    key.hash(&mut state);
                    item.structure(state);
                }
            }
        }

        impl<K: Ord + Hash, T: Tree, $($generics)*> Tree for $map {
            fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Array)) {
                $in_order(self.iter_mut()).for_each(|(_, item)| item.visit_mut(f));
            }
        }
    )+};
}

maps! {
    [] BTreeMap<K, T>, std::convert::identity;
    [S] HashMap<K, T, S>, by_key;
}

impl Arrays for () {
    fn visit<'a>(&'a self, _: &mut dyn FnMut(&'a Array)) {}

    fn structure(&self, _: &mut dyn Hasher) {}
}

impl Tree for () {
    fn visit_mut(&mut self, _: &mut dyn FnMut(&mut Array)) {}
}

macro_rules! tuples {
    ($(($($type:ident $field:tt),+))+) => {$(
        impl<$($type: Arrays),+> Arrays for ($($type,)+) {
            fn visit<'a>(&'a self, f: &mut dyn FnMut(&'a Array)) {
                $(self.$field.visit(f);)+
            }

            fn structure(&self, state: &mut dyn Hasher) {
                $(self.$field.structure(state);)+
            }
        }

        impl<$($type: Tree),+> Tree for ($($type,)+) {
            fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Array)) {
                $(self.$field.visit_mut(f);)+
            }
        }
    )+};
}

tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
