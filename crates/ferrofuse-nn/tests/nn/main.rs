//! Tests of the modules.

mod convolution;
mod errors;
mod first_release;
mod layers;
mod module;
mod pretrained;
mod pytorch;
mod recurrent;
mod shards;
mod training;
