//! Layers, [`losses`] and [optimizers](optim) for ferrofuse. Parameters are found by a derive and named as in PyTorch.
//!
//! ```
//! use ferrofuse::{Array, DType};
//! use ferrofuse_nn::{Linear, Module, RmsNorm};
//!
//! #[derive(Module)]
//! struct Block {
//!     norm: RmsNorm,
//!     layers: Vec<Linear>,
//! }
//!
//! impl Block {
//!     fn forward(&self, x: &Array) -> Array {
//!         self.layers.iter().fold(self.norm.forward(x), |x, layer| layer.forward(&x).tanh())
//!     }
//! }
//!
//! let block = Block { norm: RmsNorm::new(4, 1e-6, DType::F32), layers: vec![Linear::zeros(4, 2, true, DType::F32)] };
//! let names: Vec<String> = block.parameters().into_iter().map(|(name, _)| name).collect();
//! assert_eq!(names, ["norm.weight", "layers.0.weight", "layers.0.bias"]);
//! assert_eq!(block.forward(&Array::ones(&[3, 4], DType::F32)).shape(), [3, 2]);
//! ```

#![forbid(unsafe_code)]

// The derive names this crate, also when it is used here.
extern crate self as ferrofuse_nn;

pub mod activations;
mod attention;
mod closure;
mod conv;
pub mod distributed;
mod dropout;
mod embedding;
mod init;
mod linear;
mod lora;
pub mod losses;
mod module;
mod norm;
mod numbers;
pub mod optim;
mod parameters;
mod pool;
mod pretrained;
mod recurrent;
mod sequential;
mod upsample;
mod weight;

pub use attention::MultiHeadAttention;
pub use conv::{Conv, Conv1d, Conv2d, Conv3d, ConvTranspose, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d};
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use ferrofuse_derive::Module;
pub use init::Init;
pub use linear::Linear;
pub use lora::Lora;
pub use module::Module;
pub use norm::{BatchNorm, BatchStatistics, GroupNorm, InstanceNorm, LayerNorm, RmsNorm};
pub use parameters::{Frozen, Parameters};
pub use pool::Pool;
pub use pretrained::LoadReport;
pub use recurrent::{Gru, Lstm, Recurrent, RecurrentOptions, ReluRnn, Rnn};
pub use sequential::{Layer, Sequential};
pub use upsample::Upsample;
pub use weight::Weight;
