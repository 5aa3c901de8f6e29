//! A GGUF file means what it does to llama.cpp. `scripts/make_vocabulary_fixture.py` records how that splits a text.

use std::path::Path;

use ferrofuse::io::GgufValue::{self, Bool, Float, Integer, Integers, Strings};
use ferrofuse::{Array, DType};
use ferrofuse_lm::{ChatOptions, ChatTemplate, Generator, Message, Model, Tokenizer, convert};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{self, assert_close, assert_fails, copy, edit, folder, in_f32, logits_of, read_json, unwatched};
use crate::gguf_file::GgufFile;

/// The model in the folder `chat`.
const CHAT: &str = "gguf-joined/chat-BF16.gguf";
const HYBRID: &str = "gguf/hybrid-Q8_0.gguf";
const VOCABULARY: &str = "gguf-vocabulary/vocabulary.gguf";
const NORMAL: i64 = 1;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;
/// The chat model's `<turn>`, which no merge needs.
const SPARE: usize = 2;

fn logits(path: impl AsRef<Path>) -> Vec<f32> {
    logits_of(path, &in_f32(), &(3..43).collect::<Vec<_>>())
}

/// The logits of the chat model's folder with another rotation.
fn logits_with(rope_parameters: Value) -> Vec<f32> {
    let model = copy("chat");
    edit(&model, "config.json", json!({"rope_parameters": rope_parameters}));
    logits(&model)
}

fn converted(source: &Path) -> TempDir {
    let out = TempDir::new().unwrap();
    convert(source, &out, &in_f32(), unwatched).unwrap();
    out
}

fn text(text: &str) -> GgufValue {
    GgufValue::String(text.to_owned())
}

fn longrope(factors: [f32; 3], magnitude: f32) -> Value {
    json!({"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": magnitude})
}

#[test]
fn each_pre_tokenizer_gives_llama_cpps_tokens() {
    let (expected, mut file) = (read_json(&folder("gguf-vocabulary/expected.json")), GgufFile::open(VOCABULARY));
    for (names, text, ids) in Vec::<(Vec<String>, String, Vec<u32>)>::deserialize(expected).unwrap() {
        let encode = |path: &Path| Tokenizer::load(path).unwrap().encode(&text).unwrap();
        for name in &names {
            assert_eq!(encode(&file.set_text("tokenizer.ggml.pre", name).save()), ids, "{name}");
        }
        assert_eq!(encode(&folder(VOCABULARY)) == ids, names.contains(&"default".to_owned()));
    }
    assert_fails(Tokenizer::load(file.set_text("tokenizer.ggml.pre", "kimi-k2").save()), "`kimi-k2`");
}

#[test]
fn a_repeated_merge_keeps_its_first_rank_and_one_of_unknown_parts_is_passed_over() {
    let mut file = GgufFile::open(CHAT);
    let mut encode = |merges: &[&str]| {
        let merges = Strings(merges.iter().map(|&merge| merge.to_owned()).collect());
        Tokenizer::load(file.set("tokenizer.ggml.merges", merges).save())?.encode_verbatim("then")
    };
    // `the` and `n`, not `th` and `en`.
    assert_eq!(encode(&["t h", "th e", "zz z", "e n", "th e"]).unwrap()[0], 260);
    assert_fails(encode(&["z z"]), "makes no token");
}

#[test]
fn end_tokens_are_known_by_their_spelling_whatever_their_type() {
    let mut file = GgufFile::open(CHAT);
    for spelling in ["<|im_end|>", "<end_of_turn>", "<｜end▁of▁sentence｜>", "<|file_sep|>"] {
        for kind in [NORMAL, CONTROL, USER_DEFINED] {
            let generator = fixtures::generator(file.set_token(SPARE, spelling, kind).save());
            assert_eq!(generator.default_options().end_tokens, [1, SPARE as u32]);
            assert_eq!(generator.tokenizer().encode_verbatim(spelling).unwrap(), [SPARE as u32]);
            assert_eq!(generator.tokenizer().decode(&[SPARE as u32]).unwrap(), "");
        }
    }
    let ends = |path: &Path| fixtures::generator(path).default_options().end_tokens;
    assert_eq!(ends(converted(&file.save()).path()), [1, SPARE as u32]);
    assert_eq!(ends(&file.set_token(SPARE, "<|fim_prefix|>", NORMAL).save()), [1]);
    assert_eq!(Tokenizer::load(file.save()).unwrap().encode_verbatim("<|fim_prefix|>").unwrap(), [SPARE as u32]);
    assert_eq!(ends(&file.set("tokenizer.ggml.eot_token_id", Integer(9)).save()), [1, 9]);
}

#[test]
fn suppressed_tokens_are_read_and_outlast_a_conversion() {
    let mut file = GgufFile::open(CHAT);
    let path = file.set("tokenizer.ggml.suppress_tokens", Integers(vec![7, 9])).save();
    for generator in [fixtures::generator(&path), fixtures::generator(converted(&path))] {
        assert_eq!(generator.default_options().sampling.suppressed_tokens, [7, 9]);
    }
}

#[test]
fn unused_ids_have_no_text_and_a_padding_token_may_be_ordinary() {
    let mut file = GgufFile::open(HYBRID);
    file.set_token(287, "[PAD287]", UNUSED).set("tokenizer.ggml.padding_token_id", Integer(260));
    let path = file.save();
    for tokenizer in [Tokenizer::load(&path), Tokenizer::load(converted(&path))] {
        assert_eq!(tokenizer.unwrap().decode(&[260, 287]).unwrap(), "the");
    }
}

#[test]
fn sentencepiece_has_its_usual_ids_where_a_file_names_none() {
    let mut file = GgufFile::open("gguf/sentencepiece.gguf");
    file.metadata.remove("tokenizer.ggml.bos_token_id");
    let path = file.set("tokenizer.ggml.add_eos_token", Bool(true)).save();
    assert_eq!(Tokenizer::load(path).unwrap().encode("").unwrap(), [1, 2]);

    let encode = |path: &Path| Tokenizer::load(path).unwrap().encode_verbatim("</s>\n a").unwrap();
    let stripped = Tokenizer::load(file.save()).unwrap().encode_verbatim("</s>a").unwrap();
    assert_ne!(encode(&file.save()), stripped);
    assert_eq!(encode(&file.set_text("general.name", "Phi3").save()), stripped);
}

/// A file with only these tokens, of which the first few are control tokens.
fn with_vocabulary(algorithm: &str, tokens: &[&str], controls: usize) -> GgufFile {
    let mut file = GgufFile::open(VOCABULARY);
    file.metadata.retain(|key, _| !key.starts_with("tokenizer."));
    let kinds = (0..tokens.len()).map(|id| if id < controls { CONTROL } else { NORMAL }).collect();
    file.set_text("tokenizer.ggml.model", algorithm).set("tokenizer.ggml.token_type", Integers(kinds));
    file.set("tokenizer.ggml.tokens", Strings(tokens.iter().map(|&token| token.to_owned()).collect()));
    file
}

#[test]
fn word_pieces_are_the_longest_of_each_word_and_a_text_is_framed() {
    let mut file = with_vocabulary("bert", &["[UNK]", "[CLS]", "[SEP]", "▁ca", "▁cafe", "s", "▁!", "▁Café"], 3);
    for (id, name) in (0..).zip(["unknown", "cls", "seperator"]) {
        file.set(&format!("tokenizer.ggml.{name}_token_id"), Integer(id));
    }
    let tokenizer = Tokenizer::load(file.save()).unwrap();
    assert_eq!(tokenizer.encode("Cafés! cat cas").unwrap(), [1, 4, 5, 6, 0, 3, 5, 2]);
    assert_eq!(tokenizer.decode(&[1, 4, 5, 3, 2]).unwrap(), "cafes ca");
    let cased = Tokenizer::load(file.set("tokenizer.ggml.normalizer.lowercase", Bool(false)).save()).unwrap();
    assert_eq!(cased.encode_verbatim("Cafés").unwrap(), [7, 5]);
}

#[test]
fn gemmas_merges_join_characters_and_a_text_always_has_a_start_token() {
    let mut file = with_vocabulary("gemma4", &["<bos>", "a", "▁", "▁a", "\n", "\n\n", "<0xC3>", "<0xA9>"], 1);
    file.set("tokenizer.ggml.merges", Strings(vec!["▁ a".to_owned(), "\n \n".to_owned()]));
    file.set("tokenizer.ggml.bos_token_id", Integer(0)).set("tokenizer.ggml.add_bos_token", Bool(false));
    let (tokenizer, text, ids) = (Tokenizer::load(file.save()).unwrap(), "a a\n\né ", [0, 1, 3, 5, 6, 7, 2]);
    assert_eq!((tokenizer.encode(text).unwrap(), tokenizer.decode(&ids).unwrap()), (ids.to_vec(), text.to_owned()));
}

#[test]
fn a_prompt_has_one_start_token_where_the_file_asks_for_it() {
    let render = |path: &Path| {
        ChatTemplate::load(path).unwrap().render(&[Message::user("hi")], &ChatOptions::default()).unwrap()
    };
    for (adds, template, expected) in [
        (true, "{{ messages[0].content }}", "<s>hi"),
        (true, "{{ bos_token }}{{ messages[0].content }}", "<s>hi"),
        (false, "{{ messages[0].content }}", "hi"),
        (false, "chatml", "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"),
    ] {
        let mut file = GgufFile::open(CHAT);
        let path =
            file.set("tokenizer.ggml.add_bos_token", Bool(adds)).set_text("tokenizer.chat_template", template).save();
        assert_eq!([render(&path), render(converted(&path).path())], [expected; 2]);
    }
}

#[test]
fn the_rotation_follows_the_keys_that_llama_cpp_reads() {
    let linear = json!({"rope_type": "linear", "factor": 4.0});
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256});
    let mut louder = yarn.clone();
    louder["attention_factor"] = json!(1.5 * (1.0 + 0.1 * 4f64.ln()));
    let (four, is_yarn) = (("scaling.factor", Float(4.0)), ("scaling.type", text("yarn")));
    let stretched = [is_yarn.clone(), four.clone(), ("scaling.original_context_length", Integer(256))];
    let unread = [("scaling.yarn_attn_factor", Float(0.5)), ("scaling.yarn_beta_slow", Float(0.01))];
    let attn_factor = ("scaling.attn_factor", Float(1.5));
    let cases = [
        (vec![four.clone()], linear.clone()),
        (vec![("scale_linear", Float(4.0))], linear),
        (vec![four.clone(), ("scaling.type", text("none"))], json!({})),
        (vec![("scaling.type", text("longrope"))], json!({})),
        (vec![is_yarn], json!({})),
        ([&stretched[..], &unread].concat(), yarn),
        ([&stretched[..], std::slice::from_ref(&attn_factor)].concat(), louder),
        (vec![four, attn_factor], longrope([4.0; 3], 1.5)),
    ];
    for (keys, parameters) in cases {
        let mut file = GgufFile::open(CHAT);
        file.tensors.remove("rope_freqs.weight");
        file.metadata.extend(keys.into_iter().map(|(key, value)| (format!("llama.rope.{key}"), value)));
        let (path, expected) = (file.save(), logits_with(parameters));
        assert_close(&logits(&path), &expected);
        assert_close(&logits(converted(&path)), &expected);
    }
}

#[test]
fn stored_factors_divide_the_frequencies_and_are_chosen_by_the_context() {
    let (short, long, mut file) = ([1.0, 2.0, 3.0], [2.0, 5.0, 7.0], GgufFile::open(CHAT));
    file.tensors.insert("rope_freqs.weight".to_owned(), Array::from(short));
    let path = file.set("llama.rope.scaling.factor", Float(2.0)).save();
    assert_close(&logits(path), &logits_with(longrope([2.0, 4.0, 6.0], 1.0)));
    assert_fails(Model::load(file.set_text("llama.rope.scaling.type", "yarn").save(), &in_f32()), "scaling.type");

    file.tensors.remove("rope_freqs.weight");
    file.tensors.insert("rope_factors_short.weight".to_owned(), Array::from(short));
    file.tensors.insert("rope_factors_long.weight".to_owned(), Array::from(long));
    file.set_text("llama.rope.scaling.type", "longrope").set("llama.rope.scaling.factor", Float(0.0));
    let path = file.set("llama.rope.scaling.original_context_length", Integer(64)).save();
    for (context, factors) in [(64, short), (65, long)] {
        let mut options = in_f32();
        options.context = Some(context);
        assert_close(&logits_of(&path, &options, &(3..43).collect::<Vec<_>>()), &logits_with(longrope(factors, 1.0)));
    }
}

#[test]
fn a_size_may_be_listed_for_each_layer_and_a_bias_left_out() {
    let mut file = GgufFile::open(CHAT);
    file.set("llama.attention.head_count_kv", Integers(vec![2, 2]));
    file.tensors.insert("blk.1.ffn_down.bias".to_owned(), Array::zeros(&[20], DType::F32));
    assert_close(&logits(file.save()), &logits(folder("chat")));
    file.tensors.insert("blk.1.attn_output.bias".to_owned(), Array::full(&[20], 1f32));
    assert!(fixtures::relative_error(&logits(file.save()), &logits(folder("chat"))) > 0.01);
}

#[test]
fn what_would_change_llama_cpps_result_is_refused_by_name() {
    for (key, value) in [
        ("llama.attention.causal", Bool(false)),
        ("llama.attention.head_count_kv", Integers(vec![2, 4])),
        ("llama.rope.dimension_count", Integer(4)),
        ("llama.rope.scaling.type", text("spiral")),
        ("general.sampling.mirostat", Integer(2)),
    ] {
        assert_fails(Generator::load(GgufFile::open(CHAT).set(key, value).save(), &in_f32()), key);
    }
    for (tensor, mention) in [
        ("output.bias", "lm_head.bias"),
        ("blk.0.ffn_up.scale", "up_proj.scale"),
        ("blk.2.attn_norm.weight", "layers.2"),
    ] {
        let mut file = GgufFile::open(CHAT);
        file.tensors.insert(tensor.to_owned(), Array::zeros(&[20], DType::F32));
        assert_fails(Model::load(file.save(), &in_f32()), mention);
    }
}

#[test]
fn blocks_for_multi_token_prediction_are_skipped() {
    let mut file = GgufFile::open(CHAT);
    file.set("llama.block_count", Integer(3)).set("llama.nextn_predict_layers", Integer(1));
    file.tensors.insert("blk.2.nextn.enorm.weight".to_owned(), Array::zeros(&[20], DType::F32));
    assert_close(&logits(file.save()), &logits(folder("chat")));
}

#[test]
fn sampling_that_a_file_sets_in_part_has_llama_cpps_defaults() {
    let mut file = GgufFile::open(CHAT);
    assert_eq!(fixtures::generator(file.save()).default_options().sampling.temperature, 0.0);
    let sampling =
        fixtures::generator(file.set("general.sampling.top_k", Integer(20)).save()).default_options().sampling;
    assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p), (0.8, 20, 0.95, 0.05));
}

#[test]
fn a_files_repetition_penalty_has_llama_cpps_window() {
    for (last_n, penalty, window) in
        [(None, 1.5, Some(64)), (Some(7), 1.5, Some(7)), (Some(-1), 1.5, None), (Some(0), 1.0, None)]
    {
        let mut file = GgufFile::open(CHAT);
        file.set("general.sampling.penalty_repeat", Float(1.5));
        if let Some(tokens) = last_n {
            file.set("general.sampling.penalty_last_n", Integer(tokens));
        }
        let options = fixtures::generator(file.save()).default_options();
        assert_eq!((options.sampling.repetition_penalty, options.penalty_window), (penalty, window), "{last_n:?}");
    }
}
