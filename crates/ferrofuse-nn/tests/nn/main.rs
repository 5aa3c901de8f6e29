//! Tests of the modules.

mod layers;
mod module;
mod pytorch;
mod training;
