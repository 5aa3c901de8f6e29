//! Language models on ferrofuse: checkpoints, generation and chat.
//!
//! A [`Generator`] goes from a conversation to a streamed reply. Below it, a [`Session`] runs a [`Model`] on tokens,
//! and below that a [`Decoder`], a [`Cache`] and a [`Sampler`] are plain array code for a loop of your own.
//! An [`Engine`] serves many requests at once, and a [`ChatFormat`] makes those for conversations with tools.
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
mod bytes;
mod cache;
mod chat;
mod checkpoint;
mod convert;
mod embedding;
mod engine;
mod error;
pub mod finetune;
mod generator;
mod gguf;
mod grammar;
#[cfg(feature = "hub")]
pub mod hub;
mod loading;
mod memory;
mod model;
mod models;
mod perplexity;
mod quantization;
mod random_weights;
mod sampling;
mod text;
mod vocabularies;

pub use cache::{Batch, Cache, CacheSize, KeyValues, LayerCache, LayerState, Pass};
pub use chat::{ChatFormat, Conversation, ReasoningEffort, ReplyParser, ReplyPart, ToolChoice, dialect};
#[doc(hidden)]
pub use checkpoint::load_text;
pub use convert::convert;
pub use embedding::Embedder;
pub use engine::{Engine, EngineOptions, EngineStats, Logprobs, Output, Request, RequestId, Session};
pub use error::{Error, Result};
pub use generator::{FinishReason, GenerateOptions, Generator, Reply};
pub use grammar::{Grammar, GrammarCompiler};
pub use memory::MemoryPlan;
pub use model::{LoadOptions, Model};
pub use models::Decoder;
pub use perplexity::Perplexity;
pub use quantization::Unquantized;
pub use sampling::{Sampler, Sampling};
pub use text::{ChatOptions, ChatTemplate, Message, TextStream, Tokenizer};
