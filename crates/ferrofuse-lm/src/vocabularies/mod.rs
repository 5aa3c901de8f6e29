//! What is known of models' tokenizers, whether one comes from a folder or from a GGUF file.

pub(crate) mod infill;
mod steps;

pub(crate) use steps::{bert_normalizer, sentence_piece_decoder};
