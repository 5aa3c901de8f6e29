//! GGUF files, MLX folders, quantising while loading, and converting. `scripts/make_format_fixtures.py` makes the files.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use ferrofuse::Format;
use ferrofuse_lm::{ChatOptions, LoadOptions, Message, Model, Perplexity, Session, Tokenizer, convert};
use ferrofuse_nn::{Module, Weight};
use serde_json::json;
use tempfile::TempDir;

use crate::fixtures::{
    self, assert_close, assert_fails, expected, folder, in_f32, reference, relative_error, unwatched,
};

const HYBRID: &str = "gguf/hybrid-Q8_0.gguf";
const CHAT: &str = "gguf/chat-BF16-00002-of-00002.gguf";
const JOINED_HYBRID: &str = "gguf-joined/dense-Q8_0.gguf";
const JOINED_CHAT: &str = "gguf-joined/chat-BF16.gguf";

/// The logits of all but the last tokens in one pass, and of those one by one.
pub fn logits(path: impl AsRef<Path>, options: &LoadOptions, tokens: &[u32]) -> Vec<f32> {
    let mut session = Session::new(&Model::load(path, options).unwrap(), 1).unwrap();
    let (first, rest) = tokens.split_at(tokens.len() - 2);
    let passes = [first].into_iter().chain(rest.chunks(1));
    passes.flat_map(|pass| session.logits(&[pass]).unwrap().to_vec::<f32>().unwrap()).collect()
}

fn in_bits(bits: usize) -> LoadOptions {
    let mut options = in_f32();
    (options.bits, options.group_size) = (Some(bits), 32);
    options
}

pub fn format_of(model: &Model, layer: &str) -> Option<Format> {
    let weights = model.decoder().find::<Weight>();
    weights.iter().find(|(name, _)| name.ends_with(layer)).unwrap().1.quantized().map(|packed| packed.format())
}

#[test]
fn a_hybrid_gguf_file_stays_packed_and_gives_transformers_logits() {
    let (tokens, expected) = reference("gguf");
    assert_close(&logits(folder(HYBRID), &in_f32(), &tokens), &expected);
    assert!(relative_error(&logits(folder(HYBRID), &LoadOptions::default(), &tokens), &expected) < 0.1);
    let model = fixtures::model(HYBRID);
    for layer in ["embed_tokens", "in_proj_qkv", "out_proj", "experts.down_proj"] {
        assert_eq!(format_of(&model, layer), Some(Format::Q8_0), "{layer}");
    }
    assert_eq!(Model::plan(folder(HYBRID), &in_f32()).unwrap().weight_bytes, model.weight_bytes());
}

#[test]
fn joined_tensors_are_split_and_stay_packed() {
    let (tokens, logits_of_hybrid) = reference("gguf-joined");
    assert_close(&logits(folder(JOINED_HYBRID), &in_f32(), &tokens), &logits_of_hybrid);
    assert!(relative_error(&logits(folder(JOINED_HYBRID), &LoadOptions::default(), &tokens), &logits_of_hybrid) < 0.1);
    let model = fixtures::model(JOINED_HYBRID);
    for layer in ["in_proj_qkv", "in_proj_z", "in_proj_a", "q_proj", "v_proj"] {
        assert_eq!(format_of(&model, layer), Some(Format::Q8_0), "{layer}");
    }
    let prompt: Vec<u32> = expected("prompt");
    assert_close(&logits(folder(JOINED_CHAT), &in_f32(), &prompt), &logits(folder("chat"), &in_f32(), &prompt));
}

#[test]
fn a_split_llama_file_alone_replies_as_transformers_does() {
    let mut generator = fixtures::generator(folder(CHAT));
    let question = [Message::user(expected::<String>("question"))];
    let prompt = generator.chat_prompt(&question, &ChatOptions::default()).unwrap();
    assert_eq!(prompt, expected::<Vec<u32>>("prompt"));
    let mut options = generator.default_options();
    options.max_tokens = Some(24);
    let reply: String = generator.generate(&prompt, &options).unwrap().map(Result::unwrap).collect();
    assert_eq!(reply, expected::<String>("text"));
    assert_close(&logits(folder(CHAT), &in_f32(), &prompt), &logits(folder("chat"), &in_f32(), &prompt));
}

#[test]
fn tokenizers_in_gguf_files_split_as_their_originals_do() {
    let cases: Vec<(String, Vec<u32>)> =
        serde_json::from_value(fixtures::read_json(&folder("gguf/sentencepiece.json"))).unwrap();
    let [pieces, bytes, original] =
        ["gguf/sentencepiece.gguf", CHAT, "chat"].map(|name| Tokenizer::load(folder(name)).unwrap());
    for (text, ids) in cases {
        assert_eq!(pieces.encode(&text).unwrap(), ids, "{text}");
        assert_eq!(pieces.decode(&ids).unwrap(), text);
        assert_eq!(bytes.encode(&text).unwrap(), original.encode(&text).unwrap(), "{text}");
    }
}

#[test]
fn faults_of_a_gguf_file_are_named() {
    let (copy, file) = (fixtures::copy("gguf"), fs::read(folder(HYBRID)).unwrap());
    let load = |bytes: &[u8]| {
        fs::write(copy.path().join("changed.gguf"), bytes).unwrap();
        Model::load(copy.path().join("changed.gguf"), &in_f32())
    };
    let with = |at: usize, bytes: &[u8]| [&file[..at], bytes, &file[at + bytes.len()..]].concat();
    let after = |text: &str| file.windows(text.len()).position(|bytes| bytes == text.as_bytes()).unwrap() + text.len();
    let (axes, kind) = (after("blk.0.attn_qkv.weight"), after("blk.0.attn_qkv.weight") + 4 + 2 * 8);

    assert_fails(load(&with(kind, &[34])), "`blk.0.attn_qkv.weight`");
    assert_fails(load(&with(kind, &[34])), "TQ1_0");
    assert_fails(load(&with(axes, &[5])), "the limit is 4");
    assert_fails(load(&with(8, &[0xFF; 8])), "tensors, and the limit is 65536");
    assert_fails(load(&with(after("tokenizer.ggml.tokens") + 8, &[0xFF; 8])), "values in a list, and the limit");
    assert_fails(load(&with(after("qwen35") - 1, b"9")), "architecture `qwen39moe`");
    assert_fails(load(&with(4, &[0, 0, 0, 3])), "big-endian");
    let key = "qwen35moe.expert_count";
    assert_fails(load(&with(after(key) - key.len(), b"prism.hadamard.version")), "Hadamard");
    assert_fails(load(&file[..file.len() - 100]), "cut short");
    let nested = [&b"GGUF\x03\0\0\0"[..], &[0; 8], &1u64.to_le_bytes(), &[0; 8], &9u32.to_le_bytes()].concat();
    assert_fails(load(&[nested, b"\x09\0\0\0\x01\0\0\0\0\0\0\0".repeat(100)].concat()), "nested deeper");

    fs::remove_file(copy.path().join("chat-BF16-00002-of-00002.gguf")).unwrap();
    assert_fails(Model::load(copy.path().join("chat-BF16-00001-of-00002.gguf"), &in_f32()), "00002-of-00002");
}

#[test]
fn an_mlx_folder_gives_mlx_lms_logits() {
    let (tokens, expected) = reference("mlx");
    assert_close(&logits(folder("mlx"), &in_f32(), &tokens), &expected);
    let model = fixtures::model("mlx");
    assert_eq!(format_of(&model, "experts.up_proj"), Some(Format::Affine { bits: 4, group: 32 }));
    assert_eq!(format_of(&model, "mlp.gate"), Some(Format::Affine { bits: 8, group: 64 }));

    let other = fixtures::copy("mlx");
    fixtures::edit(&other, "config.json", json!({"quantization": {"bits": 4, "mode": "mxfp6"}}));
    assert_fails(Model::load(&other, &in_f32()), "mxfp6");
}

#[test]
fn quantising_while_loading_stays_near_the_model_and_is_planned_for() {
    let (tokens, expected) = reference("gguf");
    assert!(relative_error(&logits(folder(HYBRID), &in_bits(8), &tokens), &expected) < 0.05);
    let mut random = in_bits(3);
    random.random_weights = true;
    assert!(logits(folder(HYBRID), &random, &tokens).iter().all(|logit| logit.abs() < 100.0));
    let sizes = [in_bits(3), random].map(|options| {
        let planned = Model::plan(folder(HYBRID), &options).unwrap().weight_bytes;
        assert_eq!(planned, Model::load(folder(HYBRID), &options).unwrap().weight_bytes());
        planned
    });
    assert!(sizes[0] == sizes[1] && sizes[0] < fixtures::model(HYBRID).weight_bytes());
    assert_fails(Model::load(folder(HYBRID), &in_bits(7)), "7 bits");
}

#[test]
fn weights_that_no_group_divides_are_counted() {
    let (source, mut options) = (fixtures::copy("llama"), in_bits(4));
    let sizes = json!({"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 32});
    fixtures::edit(&source, "config.json", sizes);
    assert_eq!(Model::unquantized(&source, &options).unwrap(), None);
    options.group_size = 64;
    let left = Model::unquantized(&source, &options).unwrap().unwrap();
    // Of the embedding's rows and those of two layers, only the down projections' are not 64 long.
    let rows = 32 + 2 * (64 + 32 + 32 + 64 + 3 * 96);
    assert_eq!((left.share, left.better), (2.0 * 96.0 / f64::from(rows), Some((32, 0.0))));
}

#[test]
fn a_converted_model_is_the_model() {
    let (scratch, (tokens, _)) = (TempDir::new().unwrap(), reference("qwen3-moe"));
    let runs =
        [(HYBRID, in_f32()), (HYBRID, in_bits(5)), (CHAT, in_f32()), ("qwen3-moe", in_f32()), ("qwen3.5", in_f32())];
    for (index, (source, options)) in runs.iter().enumerate() {
        let (out, mut last) = (scratch.path().join(format!("models/{index}")), None);
        let note = |done, total| {
            last = Some((done, total));
            ControlFlow::Continue(())
        };
        let bytes = convert(folder(source), &out, options, note).unwrap();
        assert_eq!(last, Some((bytes, bytes)));
        assert_close(&logits(&out, &in_f32(), &tokens[..12]), &logits(folder(source), options, &tokens[..12]));
    }
    let generator = fixtures::generator(scratch.path().join("models/2"));
    let prompt = generator.chat_prompt(&[Message::user(expected::<String>("question"))], &ChatOptions::default());
    assert_eq!(prompt.unwrap(), expected::<Vec<u32>>("prompt"));
}

#[test]
fn a_converted_config_also_has_the_spellings_that_mlx_lm_reads() {
    for options in [in_bits(4), in_f32()] {
        let config = |source: &str| {
            let out = TempDir::new().unwrap();
            convert(folder(source), &out, &options, unwatched).unwrap();
            fixtures::read_json(&out.path().join("config.json"))
        };
        let (llama, hybrid) = (config("llama"), config(HYBRID));
        assert_eq!((llama["rope_theta"].as_f64(), &llama["rope_scaling"]["rope_type"]), (Some(1e4), &json!("llama3")));
        assert_eq!(hybrid["model_type"], "qwen3_5_moe");
        assert_eq!(hybrid["text_config"]["full_attention_interval"], 2);
        assert_eq!(config("qwen3-moe")["num_experts"], 5);
    }
}

#[test]
fn converting_overwrites_nothing_and_a_failure_leaves_nothing() {
    let (source, scratch) = (fixtures::copy("llama"), TempDir::new().unwrap());
    assert_fails(convert(&source, &source, &in_bits(4), unwatched), "not an empty folder");
    let out = scratch.path().join("model");
    assert_fails(convert(&source, &out, &in_bits(4), |_, _| ControlFlow::Break(())), "stopped");
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    let taken = |_, _| {
        fs::create_dir_all(out.join("theirs")).unwrap();
        ControlFlow::Continue(())
    };
    assert_fails(convert(&source, &out, &in_bits(4), taken), "model");
    assert_eq!([scratch.path(), &out].map(|folder| folder.read_dir().unwrap().count()), [1, 1]);
}

#[test]
fn perplexity_scores_the_second_half_of_whole_windows() {
    let ((tokens, logits), mut options) = (reference("llama"), in_f32());
    options.context = Some(41);
    let model = Model::load(folder("llama"), &options).unwrap();
    let rows: Vec<&[f32]> = logits.chunks(model.vocabulary()).collect();
    let surprise = |at: usize| rows[at].iter().map(|x| x.exp()).sum::<f32>().ln() - rows[at][tokens[at + 1] as usize];
    let score = Perplexity::measure(&model, &tokens, None, |_| ControlFlow::Continue(())).unwrap();
    assert_eq!((score.windows, score.tokens), (1, 20));
    assert_close(&[score.value() as f32], &[((20..40).map(surprise).sum::<f32>() / 20.0).exp()]);
    assert_fails(Perplexity::measure(&model, &tokens[..40], None, |_| ControlFlow::Continue(())), "40 tokens");
    assert_fails(Perplexity::measure(&model, &tokens, None, |_| ControlFlow::Break(())), "stopped");
    let mut ends_outside = tokens[..model.context()].to_vec();
    ends_outside[model.context() - 1] = model.vocabulary() as u32;
    assert_fails(Perplexity::measure(&model, &ends_outside, None, |_| ControlFlow::Continue(())), "vocabulary");
}
