//! Tests on tiny models, whose expected values `scripts/make_fixtures.py` takes from transformers.

mod adapters;
mod as_llama_cpp;
mod as_transformers;
mod chat;
mod checkpoints;
mod embeddings;
mod engine;
mod finetune;
mod fixtures;
mod formats;
mod fuzz;
mod generation;
mod gguf_file;
mod histories;
mod kernels;
mod models;
mod quantized;
mod reuse;
mod sampling;
mod scheduling;
mod schemas;
mod scores;
mod stops;
mod text;
mod windows;
