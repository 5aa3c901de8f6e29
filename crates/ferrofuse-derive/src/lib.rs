//! The derive macros of ferrofuse. Use them as `ferrofuse::Tree` and `ferrofuse_nn::Module`.

#![forbid(unsafe_code)]

mod input;

use proc_macro::TokenStream;
use proc_macro2::TokenStream as Tokens;
use quote::quote;
use syn::{DeriveInput, parse_macro_input};

use crate::input::{Field, Input, Role};

/// Makes a struct or an enum a tree of the arrays in its fields.
///
/// Each field is a tree itself, unless it has one of these attributes:
///
/// - `#[tree(setting)]`: a plain value that implements `Debug`. A compiled function traces again when it differs.
/// - `#[tree(skip)]`: never looked at.
#[proc_macro_derive(Tree, attributes(tree))]
pub fn derive_tree(input: TokenStream) -> TokenStream {
    expand(&parse_macro_input!(input), "tree", |input| tree(input, &quote!(::ferrofuse::Tree)))
}

/// Makes a struct or an enum a module, and a tree, whose parameters are named after its fields.
///
/// Each field is a module or an array, unless it is marked `#[module(setting)]` or `#[module(skip)]`, which mean what
/// they do for a tree. `#[module(name = EXPRESSION)]` gives a field another name, and `#[module(flatten)]` none, so
/// that its parameters count as the parent's own. The only field of a tuple struct or variant is always flattened.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: TokenStream) -> TokenStream {
    expand(&parse_macro_input!(input), "module", |input| {
        let bound = quote!(::ferrofuse_nn::Module);
        [tree(input, &bound), module(input, &bound)].into_iter().collect()
    })
}

fn expand(item: &DeriveInput, attribute: &str, generate: impl Fn(&Input) -> Tokens) -> TokenStream {
    Input::parse(item, attribute).map_or_else(syn::Error::into_compile_error, |input| generate(&input)).into()
}

fn tree(input: &Input, bound: &Tokens) -> Tokens {
    let visit = input.for_children(|Field { binding, .. }| quote!(::ferrofuse::Arrays::visit(#binding, f);));
    let visit_mut = input.for_children(|Field { binding, .. }| quote!(::ferrofuse::Tree::visit_mut(#binding, f);));
    let structure = input.for_fields(|Field { binding, role, .. }| match role {
        Role::Child => Some(quote!(::ferrofuse::Arrays::structure(#binding, state);)),
        Role::Setting => Some(quote!(::std::hash::Hash::hash(&::std::format!("{:?}", #binding), &mut state);)),
        Role::Skip => None,
    });
    let variant =
        input.is_enum().then(|| quote!(::std::hash::Hash::hash(&::std::mem::discriminant(self), &mut state);));

    let arrays = input.implement(&quote!(::ferrofuse::Arrays), bound);
    let tree = input.implement(&quote!(::ferrofuse::Tree), bound);
    quote! {
        #arrays {
            fn visit<'visit>(&'visit self, f: &mut dyn FnMut(&'visit ::ferrofuse::Array)) {
                #visit
            }

            fn structure(&self, mut state: &mut dyn ::std::hash::Hasher) {
                #variant
                #structure
            }
        }

        #tree {
            fn visit_mut(&mut self, f: &mut dyn FnMut(&mut ::ferrofuse::Array)) {
                #visit_mut
            }
        }
    }
}

fn module(input: &Input, bound: &Tokens) -> Tokens {
    let children = input.for_children(|Field { binding, name, .. }| quote!(f(#name, #binding);));
    let header = input.implement(bound, bound);
    quote! {
        #header {
            fn children<'visit>(&'visit self, f: &mut dyn FnMut(&str, &'visit dyn #bound)) {
                #children
            }

            fn children_mut(&mut self, f: &mut dyn FnMut(&str, &mut dyn #bound)) {
                #children
            }
        }
    }
}
