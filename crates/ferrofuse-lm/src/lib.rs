//! Language models on ferrofuse: checkpoints, generation and chat.
//!
//! A [`Generator`] goes from a conversation to a streamed reply. Below it, an [`Engine`] runs a [`Model`] on many
//! requests at once, which a [`ChatFormat`] or an [`Embedder`] makes, and a [`Session`] is an engine for one batch.
//! Below those, a [`Decoder`], a [`Cache`] and a [`Sampler`] are plain array code for a loop of your own.
//! To add a model family, build its [`Architecture`] from [`blocks`], and [`register`] it.
//!
//! ```no_run
//! use ferrofuse_lm::{ChatOptions, Generator, LoadOptions, Message};
//!
//! let mut generator = Generator::load("SmolLM2-135M-Instruct", &LoadOptions::default())?;
//! let prompt = generator.chat_prompt(&[Message::user("Why is the sky blue?")], &ChatOptions::default())?;
//! for piece in generator.generate(&prompt, &generator.default_options())? {
//!     print!("{}", piece?);
//! }
//! # Ok::<(), ferrofuse_lm::Error>(())
//! ```

#![forbid(unsafe_code)]

mod adapter;
mod architecture;
pub mod blocks;
mod bytes;
mod cache;
mod chat;
mod checkpoint;
mod convert;
mod embedding;
mod engine;
mod error;
mod file_version;
pub mod finetune;
mod generator;
mod gguf;
mod grammar;
#[cfg(feature = "hub")]
pub mod hub;
mod image;
mod load_options;
mod loader;
mod memory;
mod model;
mod models;
mod offload;
mod parallel;
mod perplexity;
mod quantization;
mod random_weights;
mod ranks;
mod sampling;
mod source;
mod tensors;
mod text;
mod vision;
mod vocabularies;
mod weight_loader;

pub use architecture::{Architecture, Decoder, Export, Family, Transformer, VisionLayout, VisionTower};
pub use cache::{Batch, Cache, CacheSize, CacheType, KeyValues, LayerCache, LayerState, Pass};
pub use chat::{ChatFormat, Conversation, ReasoningEffort, ReplyParser, ReplyPart, ToolChoice, dialect};
pub use checkpoint::{Config, load_text};
pub use convert::convert;
pub use embedding::Embedder;
pub use engine::{
    Draft, DraftModel, Engine, EngineOptions, EngineStats, Logprobs, Output, RankUsage, Request, RequestId, Session,
};
pub use error::{Error, Result};
pub use generator::{Generator, Reply};
pub use gguf::{GgufFile, GgufLayout};
pub use grammar::{Grammar, GrammarCompiler};
pub use image::Image;
pub use load_options::{DraftKind, LoadOptions, Parallel};
pub use memory::MemoryPlan;
pub use model::Model;
pub use models::register;
pub use offload::HostWeights;
pub use parallel::check_ranks_agree;
pub use perplexity::Perplexity;
pub use quantization::Unquantized;
pub use sampling::{FinishReason, GenerateOptions, Sampler, Sampling};
pub use tensors::{Tensors, concat_rows, take_rows};
pub use text::{ChatOptions, ChatTemplate, Message, TextStream, Tokenizer};
pub use vision::PlacedImage;
