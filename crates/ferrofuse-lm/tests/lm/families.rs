//! What is particular to single families: their files in each format, their older configs, and their limits.
//! `scripts/make_family_fixtures.py` and `make_converted_fixtures.py` make the GGUF files and the MLX folders.

use std::collections::BTreeMap;
use std::sync::Mutex;

use ferrofuse::io::{self, GgufValue};
use ferrofuse::{Array, Arrays, DType, Format, s};
use ferrofuse_lm::blocks::{Attention, DecoderLayer, Layer, Mlp, ModelArgs};
use ferrofuse_lm::{
    Cache, CacheSize, Config, Decoder, Family, LayerCache, LayerState, LoadOptions, Model, Pass, Result, Sampling,
    Session, Transformer, convert, register,
};
use ferrofuse_nn::{Module, Parameters};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{
    self, assert_close, assert_fails, copy, edit, folder, in_f32, logits_of, read_json, reference, unwatched,
};
use crate::formats::{format_of, logits};
use crate::gguf_file::GgufFile;

const PACKED: &str = "gemma/gemma4-packed/model.gguf";
const MXFP4_FILE: &str = "gpt-oss-mxfp4.gguf";

/// The fixtures that have a GGUF file of the same name.
const CONVERTED: [&str; 10] = [
    "mixtral",
    "ministral3",
    "phi3",
    "qwen3-next",
    "lfm2",
    "lfm2-moe",
    "lfm3",
    "glm4-moe-lite",
    "inkling2",
    "inkling2-loop",
];

#[track_caller]
pub fn assert_is(name: &str, model: impl AsRef<std::path::Path>) {
    let (tokens, expected) = reference(name);
    assert_close(&logits(model, &in_f32(), &tokens), &expected);
}

/// A fixture with some fields of its text model's config changed, and those that are `null` taken out.
pub fn with_config(name: &str, fields: Value) -> TempDir {
    let model = copy(name);
    let mut whole = read_json(&model.path().join("config.json"));
    let config = if whole.get("text_config").is_some() { &mut whole["text_config"] } else { &mut whole };
    let config = config.as_object_mut().unwrap();
    config.extend(fields.as_object().unwrap().clone());
    config.retain(|_, value| !value.is_null());
    std::fs::write(model.path().join("config.json"), whole.to_string()).unwrap();
    model
}

pub fn with_tensors(name: &str, change: impl FnOnce(&mut BTreeMap<String, Array>)) -> TempDir {
    let model = copy(name);
    let path = model.path().join("model.safetensors");
    let mut tensors = io::load_safetensors(&path).unwrap();
    change(&mut tensors);
    io::save_safetensors(path, tensors).unwrap();
    model
}

/// A GGUF file with the tokenizer of another, since it has none.
pub fn with_tokenizer(name: &str) -> GgufFile {
    let mut file = GgufFile::open(name);
    let other = GgufFile::open("gguf-joined/chat-BF16.gguf").metadata;
    file.metadata.extend(other.into_iter().filter(|(key, _)| key.starts_with("tokenizer.")));
    file
}

#[test]
fn gemma_gives_transformers_logits_through_llama_cpps_converter() {
    for name in ["gemma4", "gemma4-moe", "gemma4-small"] {
        assert_is(name, folder(&format!("gemma/{name}.gguf")));
    }
    assert_is("gemma/gemma3", folder("gemma/gemma3/model.gguf"));
    assert_is("gemma/gemma4-packed", folder(PACKED));
    let model = fixtures::model(PACKED);
    for layer in ["embed_tokens_per_layer", "0.self_attn.v_proj", "experts.up_proj", "experts.down_proj"] {
        assert_eq!(format_of(&model, layer), Some(Format::Q8_0), "{layer}");
    }
}

#[test]
fn llama_cpps_files_and_our_conversions_give_transformers_logits() {
    // In a longer context, Phi-3's file would take LongRoPE's other factors.
    let mut options = in_f32();
    options.context = Some(100);
    for name in CONVERTED {
        let ((tokens, expected), file) = (reference(name), with_tokenizer(&format!("{name}.gguf")));
        println!("{name}");
        assert_close(&logits(file.save(), &options, &tokens), &expected);
        for source in [folder(name), file.save()] {
            let out = TempDir::new().unwrap();
            convert(source, &out, &in_f32(), unwatched).unwrap();
            assert_is(name, &out);
            // Another program finds each tensor where transformers put it.
            let read = |folder: &std::path::Path| io::load_safetensors(folder.join("model.safetensors")).unwrap();
            let published = read(&folder(name));
            for (tensor, written) in read(out.path()) {
                let found = published.get(&tensor).or(published.get(&format!("language_model.{tensor}")));
                assert_eq!(found.map(Array::shape), Some(written.shape()), "{tensor}");
            }
        }
    }
}

#[test]
fn gradients_through_latent_biased_and_sparse_attention_are_pytorchs() {
    const EMBEDDING: &str = "model.embed_tokens.weight";
    for name in ["glm4-moe-lite", "inkling2-loop", "qwen4", "qwen4-moe"] {
        let expected = io::load_safetensors(folder(name).join("expected.safetensors")).unwrap();
        let (model, tokens) = (fixtures::model(name), expected["tokens"].astype(DType::I32).expand_dims(0));
        let embedding = model.decoder().parameters().into_iter().filter(|(name, _)| name == EMBEDDING);
        let embedding: Parameters = embedding.map(|(name, table)| (name, table.clone())).collect();
        let (inputs, targets) = (tokens.slice(s![.., ..-1]), tokens.slice(s![.., 1..]));
        let gradient =
            ferrofuse::grad(|own: &Parameters| model.decoder().with(own).loss(&inputs, &targets, true))(&embedding);
        assert_close(&gradient[EMBEDDING].to_vec().unwrap(), &expected["gradient"].to_vec().unwrap());
    }
}

#[test]
fn phi3_takes_the_long_factors_past_its_trained_length_and_by_their_old_name() {
    // The fixture's factors change places, and keep the magnitude of its 256 trained tokens in 4,096.
    let rotation = json!({
        "type": "su", "short_factor": [2, 3, 7], "long_factor": [1, 1.5, 2], "attention_factor": 1.5f64.sqrt(),
    });
    let fields = json!({
        "rope_parameters": null, "rope_scaling": rotation, "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 24,
    });
    let (tokens, expected) = reference("phi3");
    assert_close(&logits_of(with_config("phi3", fields), &in_f32(), &tokens), &expected);
}

#[test]
fn glm_keeps_one_compressed_vector_for_each_token_and_drops_its_extra_layer() {
    let cache = Cache::new(&fixtures::model("glm4-moe-lite"), CacheSize::new(1, 1, 1));
    assert_eq!(cache.arrays().into_iter().map(Array::size).collect::<Vec<_>>(), [13 + 6; 2]);
    let with = |name: &str| {
        with_tensors("glm4-moe-lite", |tensors| drop(tensors.insert(name.to_owned(), Array::zeros(&[3], DType::F32))))
    };
    assert_is("glm4-moe-lite", with("model.layers.2.eh_proj.weight"));
    assert_fails(Model::load(with("model.layers.3.eh_proj.weight"), &in_f32()), "no place");
}

#[test]
fn inkling_keeps_its_published_experts_packed_and_gives_transformers_logits() {
    assert_is("inkling2-packed", folder("inkling2-packed"));
    let model = fixtures::model("inkling2-packed");
    let formats = ["0.mlp.experts.up_proj", "1.mlp.experts.down_proj"].map(|layer| format_of(&model, layer));
    assert_eq!(formats, [Some(Format::NVFP4), Some(Format::Fp8 { group: 32 })]);
}

#[test]
fn gpt_oss_keeps_its_experts_in_mxfp4_and_gives_transformers_logits() {
    for (source, format) in [("gpt-oss-mxfp4", Format::Mxfp4Planar), (MXFP4_FILE, Format::MXFP4)] {
        assert_is("gpt-oss-mxfp4", folder(source));
        for layer in ["experts.gate_proj", "experts.up_proj", "experts.down_proj"] {
            assert_eq!(format_of(&fixtures::model(source), layer), Some(format), "{layer}");
        }
    }
    let config_alone = copy("gpt-oss-mxfp4");
    std::fs::remove_file(config_alone.path().join("model.safetensors")).unwrap();
    let planned = Model::plan(&config_alone, &in_f32()).unwrap().weight_bytes;
    assert_eq!(planned, fixtures::model("gpt-oss-mxfp4").weight_bytes());
}

#[test]
fn mlx_folders_give_mlx_lms_logits() {
    for name in ["gemma/gemma3-mlx", "gemma/gemma4-mlx", "gpt-oss-mlx"] {
        assert_is(name, folder(name));
    }
}

#[test]
fn a_converted_model_of_each_is_the_model() {
    let mut in_bits = in_f32();
    (in_bits.bits, in_bits.group_size) = (Some(4), 32);
    let dense = [
        "gemma3",
        "gemma/gemma3/model.gguf",
        "gemma4",
        "gemma4-moe",
        "gemma4-small",
        PACKED,
        "gpt2",
        "gpt-oss",
        MXFP4_FILE,
        "qwen4",
    ];
    let quantised = ["inkling2-packed", "gpt-oss-mxfp4", "gemma/gemma3-mlx", PACKED, "gpt2"];
    let runs = dense.map(|name| (name, in_f32())).into_iter().chain(quantised.map(|name| (name, in_bits.clone())));
    for (source, options) in runs {
        let (out, tokens) = (TempDir::new().unwrap(), &reference("gpt2").0[..12]);
        let file = source.ends_with(".gguf").then(|| with_tokenizer(source));
        convert(file.as_ref().map_or(folder(source), GgufFile::save), &out, &options, unwatched).unwrap();
        assert_close(&logits_of(&out, &in_f32(), tokens), &logits_of(folder(source), &options, tokens));
    }
}

#[test]
fn gemmas_configs_mean_the_same_as_they_were_published() {
    let third = json!({
        "rope_parameters": null, "layer_types": null, "tie_word_embeddings": null, "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    });
    assert_is("gemma3", with_config("gemma3", third));
    let fourth = json!({"per_layer_config": null, "global_head_dim": 18, "num_global_key_value_heads": 1});
    // Without `attention_k_eq_v`, the second of these has no effect.
    for name in ["gemma4", "gemma4-small"] {
        assert_is(name, with_config(name, fourth.clone()));
    }
}

#[test]
fn gemma4s_unused_keys_and_towers_are_passed_over() {
    let with = |name: &str| {
        with_tensors("gemma4-small", |tensors| drop(tensors.insert(name.to_owned(), Array::zeros(&[3], DType::F32))))
    };
    assert_is("gemma4-small", with("model.language_model.layers.2.self_attn.k_proj.weight"));
    assert_is("gemma4-small", with("model.audio_tower.layers.0.norm.weight"));
    assert_fails(Model::load(with("model.language_model.layers.2.router.scale"), &in_f32()), "no place");
}

#[test]
fn what_a_family_cannot_follow_is_refused_by_name() {
    for (name, field, value) in [
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("gemma4", "use_bidirectional_attention", json!("all")),
        ("gemma4", "per_layer_config", json!({"2": {"sliding_window": 4}})),
        ("gemma4", "rope_parameters", json!({"rope_theta": 1e4})),
        ("gemma4-moe", "top_k_experts", json!(6)),
        ("gemma4-small", "num_kv_shared_layers", json!(3)),
        ("gemma4-small", "per_layer_config", json!({"3": {"head_dim": 18}})),
        ("gemma4-small", "vocab_size_per_layer_input", json!(30)),
        ("gpt-oss", "num_experts_per_tok", json!(6)),
        ("glm4-moe-lite", "n_group", json!(5)),
        ("glm4-moe-lite", "mlp_layer_types", json!(["dense"])),
        ("inkling2", "scoring_func", json!("softmax")),
        ("inkling2", "swa_num_key_value_heads", json!(2)),
        ("qwen4", "indexer_compress_ratio", json!(5)),
        ("qwen4", "output_gate_type", json!("relu")),
        ("lfm2", "layer_types", json!(["conv", "sliding_attention", "conv"])),
        ("lfm3", "rope_parameters", json!({"rope_theta": 1e4})),
        ("gpt2", "add_cross_attention", json!(true)),
        ("bert", "position_embedding_type", json!("relative_key")),
        ("bert", "is_decoder", json!(true)),
    ] {
        assert_fails(Model::load(with_config(name, json!({field: value})), &in_f32()), &format!("`{field}`"));
    }
    for (key, value) in [
        ("gemma4.attention.sliding_window_pattern", GgufValue::Integers(vec![1, 0])),
        ("gemma4.rope.dimension_count_swa", GgufValue::Integer(2)),
    ] {
        assert_fails(Model::load(GgufFile::open("gemma/gemma4.gguf").set(key, value).save(), &in_f32()), key);
    }
}

#[test]
fn gemma_does_not_run_in_f16_unless_that_is_asked_for() {
    let halved =
        |name| with_tensors(name, |all| all.values_mut().for_each(|tensor| *tensor = tensor.astype(DType::F16)));
    let dtype = |name| Model::load(halved(name), &LoadOptions::default()).unwrap().dtype();
    assert_eq!([dtype("gemma3"), dtype("gpt2")], [DType::BF16, DType::F16]);
}

#[test]
fn gpt2_loads_as_it_was_published_and_has_only_its_positions() {
    let published = with_tensors("gpt2", |tensors| {
        *tensors = tensors.iter().map(|(name, tensor)| (name.replace("transformer.", ""), tensor.clone())).collect();
        tensors.insert("h.0.attn.bias".to_owned(), Array::ones(&[1, 1, 75, 75], DType::F32));
    });
    assert_is("gpt2", &published);
    assert_eq!(fixtures::model("gpt2").context(), 75);
    let mut options = in_f32();
    options.context = Some(76);
    assert_fails(Model::load(&published, &options), "only 75 positions");
}

#[test]
fn bert_gives_transformers_states_alone_and_padded() {
    let expected = io::load_safetensors(folder("bert/expected.safetensors")).unwrap();
    let (tokens, states) = (expected["tokens"].expand_dims(0), expected["states"].to_vec::<f32>().unwrap());
    let older = with_tensors("bert", |tensors| {
        let renamed = |name: &str| name.replace("bert.", "").replace("Norm.weight", "Norm.gamma");
        *tensors = tensors.iter().map(|(name, tensor)| (renamed(name), tensor.clone())).collect();
    });
    for model in [fixtures::model("bert"), Model::load(older, &in_f32()).unwrap(), fixtures::model("bert.gguf")] {
        let decoder = model.decoder();
        assert_close(&decoder.forward(&tokens).to_vec().unwrap(), &states);
        // The padding reaches past the table of positions.
        let padded = ferrofuse::concatenate(&[&tokens, &tokens.slice(s![.., ..10])], 1);
        let hidden = decoder.run(&padded, &mut Pass::padded(&padded, &Array::from([70])));
        assert_close(&hidden.slice(s![.., ..70]).to_vec().unwrap(), &states);
        assert!(decoder.logits(&hidden).check().unwrap_err().to_string().contains("no head"));
    }
    assert_fails(convert(folder("bert"), TempDir::new().unwrap(), &in_f32(), unwatched), "embedding model");
}

#[test]
fn a_decoder_that_sentence_transformers_saved_needs_no_head() {
    let model = with_tensors("qwen3", |tensors| drop(tensors.remove("lm_head.weight").unwrap()));
    assert_fails(Model::load(&model, &in_f32()), "`lm_head.weight` is missing");
    edit(&model, "modules.json", json!({}));
    let tokens = Array::from_slice(&[3, 1, 4], &[1, 3]);
    let [headless, whole] = [Model::load(&model, &in_f32()).unwrap(), fixtures::model("qwen3")];
    assert!(!headless.decoder().has_lm_head() && whole.decoder().has_lm_head());
    let states = |model: &Model| model.decoder().forward(&tokens).to_vec::<f32>().unwrap();
    assert_eq!(states(&headless), states(&whole));
}

#[test]
fn a_registered_family_loads_by_its_model_type() {
    fn build(config: &Config, dtype: DType) -> Result<Decoder> {
        let args = &ModelArgs::from_config(config, dtype)?;
        let mlp = Mlp::new(args, config.size("intermediate_size")?, true);
        Ok(Transformer::new(args, |_| Ok(DecoderLayer::new(args, Attention::new(args, true), mlp.clone())))?.into())
    }
    let model = with_config("llama", json!({"model_type": "with_biases"}));
    assert_fails(Model::load(&model, &in_f32()), "`with_biases` is not supported");
    register(Family::new("with_biases", build));
    assert_is("llama", &model);
}

#[test]
fn the_last_layer_finishes_only_the_last_token_of_a_prompt() {
    static FINISHED: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    #[derive(Clone, Module)]
    struct Counting(#[module(flatten)] DecoderLayer);
    impl Layer for Counting {
        fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
            let x = self.0.forward(x, cache);
            cache.finish(&x, |x| {
                FINISHED.lock().unwrap().push(x.dim(1));
                x.clone()
            })
        }

        fn state(&self) -> LayerState {
            self.0.state()
        }
    }
    fn build(config: &Config, dtype: DType) -> Result<Decoder> {
        let args = &ModelArgs::from_config(config, dtype)?;
        let mlp = Mlp::new(args, config.size("intermediate_size")?, true);
        let layer = DecoderLayer::new(args, Attention::new(args, true), mlp);
        Ok(Transformer::new(args, |_| Ok(Counting(layer.clone())))?.into())
    }
    register(Family::new("counting", build));
    let model = Model::load(with_config("llama", json!({"model_type": "counting"})), &in_f32()).unwrap();
    let (tokens, logits) = reference("llama");
    let last = &logits[logits.len() - logits.len() / tokens.len()..];
    let likeliest = (0..last.len()).max_by(|&a, &b| last[a].total_cmp(&last[b])).unwrap();

    let mut session = Session::new(&model, 1).unwrap();
    FINISHED.lock().unwrap().clear();
    session.start(&[&tokens], &[Sampling::default()], 1).unwrap();
    assert_eq!(session.next_tokens().unwrap(), Some(vec![likeliest as u32]));
    let finished = FINISHED.lock().unwrap();
    let padded = if model.device().is_accelerator() { 32 } else { 1 };
    assert!(finished[0] >= tokens.len() && finished[1] == padded, "{finished:?}");
}
