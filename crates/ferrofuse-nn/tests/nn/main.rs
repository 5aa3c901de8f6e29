//! Tests of the modules.

mod errors;
mod layers;
mod module;
mod pytorch;
mod training;
