//! Tests of the modules.

mod convolution;
mod errors;
mod layers;
mod module;
mod pretrained;
mod pytorch;
mod recurrent;
mod shares;
mod training;
