//! Tests on tiny models, whose expected values `scripts/make_fixtures.py` takes from transformers.

mod chat;
mod checkpoints;
mod engine;
mod fixtures;
mod generation;
mod models;
mod sampling;
mod text;
