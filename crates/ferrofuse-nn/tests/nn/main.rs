//! Tests of the modules.

mod layers;
mod module;
