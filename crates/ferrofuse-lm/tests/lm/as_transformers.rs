//! A folder means what it does to transformers. `scripts/make_loader_fixtures.py` records that for edited folders.

use std::fs;
use std::path::Path;

use ferrofuse::{Array, DType, io};
use ferrofuse_lm::{
    ChatFormat, ChatOptions, ChatTemplate, Conversation, Generator, Message, Model, ReplyPart, Tokenizer, convert,
};
use ferrofuse_nn::Parameters;
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{
    self, assert_close, assert_fails, copy, edit, folder, in_f32, logits_of, read_json, reference, unwatched,
};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const EMBEDDING: &str = "model.embed_tokens.weight";

fn recorded(key: &str) -> Value {
    read_json(&folder("loaders.json"))[key].take()
}

/// Each recorded case, with its folder.
fn cases(key: &str) -> Vec<(TempDir, Value)> {
    let make = |case: &Value| {
        let model = copy(case["model"].as_str().unwrap());
        for (name, change) in case["edits"].as_object().unwrap() {
            let path = model.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match change {
                Value::Null => fs::remove_file(path).unwrap(),
                Value::String(text) => fs::write(path, text).unwrap(),
                fields => {
                    edit(&model, name, fields.clone());
                    let mut json = read_json(&path);
                    json.as_object_mut().unwrap().retain(|_, value| value != "(absent)");
                    fs::write(path, json.to_string()).unwrap();
                }
            }
        }
        (model, case.clone())
    };
    recorded(key).as_array().unwrap().iter().map(make).collect()
}

fn converted(source: impl AsRef<Path>) -> TempDir {
    let out = TempDir::new().unwrap();
    convert(source, &out, &in_f32(), unwatched).unwrap();
    out
}

fn with_tensors(name: &str, change: impl FnOnce(&mut Parameters)) -> TempDir {
    let (model, mut tensors) = (copy(name), io::load_safetensors(folder(name).join(WEIGHTS)).unwrap());
    change(&mut tensors);
    io::save_safetensors(model.path().join(WEIGHTS), tensors).unwrap();
    model
}

#[track_caller]
fn assert_is(name: &str, model: &TempDir) {
    let (tokens, expected) = reference(name);
    assert_close(&logits_of(model, &in_f32(), &tokens), &expected);
}

fn prompt(template: &ChatTemplate, variables: Value) -> String {
    let mut options = ChatOptions::default();
    options.variables = variables.as_object().unwrap().clone();
    template.render(&[Message::user("")], &options).unwrap()
}

#[test]
fn edited_configs_give_transformers_logits() {
    for (model, case) in cases("configs") {
        let expected = Vec::<f32>::deserialize(&case["logits"]).unwrap();
        let logits = logits_of(&model, &in_f32(), &reference(case["model"].as_str().unwrap()).0[..24]);
        let error = fixtures::relative_error(&logits[logits.len() - expected.len()..], &expected);
        assert!(error < 1e-4, "{} is off by {error:e}", case["edits"]);
    }
}

#[test]
fn a_config_that_cannot_be_followed_is_refused_by_name() {
    let linear = json!({"rope_type": "linear", "factor": 2.0});
    for (fields, mention) in [
        (json!({"is_causal": false}), "`is_causal`"),
        (json!({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}), "`per_layer_config`"),
        (json!({"rope_parameters": {"full_attention": linear}}), "`full_attention`"),
        (json!({"rope_parameters": linear, "partial_rotary_factor": 0.7}), "`partial_rotary_factor`"),
        (json!({"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": linear}), "lacks its `rope_theta` of 500000"),
    ] {
        let model = copy("llama");
        edit(&model, "config.json", fields);
        assert_fails(Model::load(&model, &in_f32()), mention);
    }
}

#[test]
fn a_window_is_4096_tokens_where_it_is_left_out_and_none_where_it_is_null() {
    let logits = |name: &str, window: Option<Value>, nested: bool| {
        let (model, mut config) = (copy(name), read_json(&folder(name).join("config.json")));
        config.as_object_mut().unwrap().remove("sliding_window");
        config.as_object_mut().unwrap().extend(window.map(|window| ("sliding_window".to_owned(), window)));
        config["max_position_embeddings"] = json!(8192);
        let config = if nested { json!({"model_type": "llava", "text_config": config}) } else { config };
        fs::write(model.path().join("config.json"), config.to_string()).unwrap();
        let tokens: Vec<u32> = (0..4400).map(|at| if at < 300 { 5 } else { 7 }).collect();
        logits_of(&model, &in_f32(), &tokens).split_off(4399 * 37)
    };
    for (name, nested) in [("qwen2", false), ("mistral", true)] {
        let [absent, null] = [None, Some(json!(null))].map(|window| logits(name, window, nested));
        assert_eq!(absent, logits(name, Some(json!(4096)), false));
        assert_close(&null, &logits(name, Some(json!(8192)), false));
        assert!(fixtures::relative_error(&absent, &null) > 1e-3);
    }
}

#[test]
fn json_may_hold_pythons_floats_in_fields_that_are_not_used() {
    let model = copy("chat");
    let add = |file: &str, fields: &str| {
        edit(&model, file, json!({"first": 1}));
        let text = fs::read_to_string(model.path().join(file)).unwrap();
        fs::write(model.path().join(file), format!("{}, {fields}}}", text.strip_suffix('}').unwrap())).unwrap();
    };
    add("config.json", r#""losses": [Infinity, -Infinity, NaN]"#);
    add("generation_config.json", r#""max_time": Infinity"#);
    add("tokenizer_config.json", r#""model_max_length": Infinity, "pad_token": "\"NaN\\", "mask_token": "Infinity""#);
    let template = fixtures::generator(converted(&model)).template().clone();
    assert_eq!(["pad_token", "mask_token"].map(|name| template.special_token(name).unwrap()), ["\"NaN\\", "Infinity"]);

    fs::copy(folder("chat/config.json"), model.path().join("config.json")).unwrap();
    add("config.json", r#""rms_norm_eps": NaN"#);
    assert_fails(Model::load(&model, &in_f32()), "`rms_norm_eps` is NaN");
}

#[test]
fn a_file_in_another_encoding_is_refused_with_its_line() {
    let model = copy("chat");
    for (bytes, line) in [(&b"{{ x }}\nd\xe9j\xe0"[..], 2), (b"{\0{\0", 1)] {
        fs::write(model.path().join("chat_template.jinja"), bytes).unwrap();
        assert_fails(ChatTemplate::load(&model), &format!("chat_template.jinja: line {line}: the text is not UTF-8"));
    }
}

#[test]
fn a_tied_head_is_held_once_unless_it_was_trained_apart() {
    let ((tokens, expected), bytes) = (reference("llama"), fixtures::model("llama").weight_bytes());
    let with_head = |head: fn(&Array) -> Array| {
        with_tensors("llama", |tensors| drop(tensors.insert("lm_head.weight".to_owned(), head(&tensors[EMBEDDING]))))
    };
    let head_alone = with_tensors("llama", |tensors| {
        let embedding = tensors.remove(EMBEDDING).unwrap();
        tensors.insert("lm_head.weight".to_owned(), embedding);
    });
    for model in [with_head(Array::clone), with_head(|embedding| embedding.astype(DType::F32)), head_alone] {
        assert_is("llama", &model);
        assert_eq!(Model::load(&model, &in_f32()).unwrap().weight_bytes(), bytes);
    }
    let (apart, doubled) = (with_head(|embedding| embedding * 2.0), expected.iter().map(|x| 2.0 * x));
    assert_eq!(Model::plan(&apart, &in_f32()).unwrap().weight_bytes, bytes + 37 * 20 * 4);
    for model in [converted(&apart), apart] {
        assert_close(&logits_of(&model, &in_f32(), &tokens), &doubled.clone().collect::<Vec<_>>());
    }
}

#[test]
fn a_tensor_that_nothing_takes_is_an_error_unless_it_is_harmless() {
    let with = |name: &str, tensor: &str| {
        with_tensors(name, |tensors| drop(tensors.insert(tensor.to_owned(), Array::zeros(&[3], DType::F32))))
    };
    for tensor in ["lm_head.bias", "score.weight", "model.norm.bias", "model.layers.0.self_attn.sinks", "mtp.fc.weight"]
    {
        assert_fails(Model::load(with("llama", tensor), &in_f32()), &format!("`{tensor}` is in the checkpoint"));
    }
    assert_is("llama", &with("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"));
    assert_is("qwen3.5", &with("qwen3.5", "mtp.fc.weight"));
}

#[test]
fn a_model_that_was_saved_without_its_head_has_shorter_names() {
    let shorten = |(name, tensor): (&String, &Array)| (name.trim_start_matches("model.").to_owned(), tensor.clone());
    assert_is("llama", &with_tensors("llama", |tensors| *tensors = tensors.iter().map(shorten).collect()));
}

#[test]
fn weights_are_found_where_transformers_or_mlx_lm_finds_them() {
    let stale = json!({"weight_map": {"x": "model-00001-of-00009.safetensors"}});
    let whole = copy("llama");
    edit(&whole, INDEX, stale.clone());
    assert_is("llama", &whole);
    fs::write(whole.path().join("model-00001-of-00009.safetensors"), "not a model").unwrap();
    assert_is("llama", &whole);

    fs::rename(whole.path().join(WEIGHTS), whole.path().join("best.safetensors")).unwrap();
    edit(&whole, "config.json", json!({"transformers_weights": "best.safetensors"}));
    assert_is("llama", &whole);
    assert_is("llama", &converted(&whole));

    let (sharded, expected) = (copy("chat"), logits_of(folder("chat"), &in_f32(), &[1, 2, 3]));
    edit(&sharded, INDEX, stale);
    assert_eq!(logits_of(&sharded, &in_f32(), &[1, 2, 3]), expected);
    fs::remove_file(sharded.path().join("model-00002-of-00002.safetensors")).unwrap();
    assert_fails(Model::load(&sharded, &in_f32()), "00009.safetensors: the file is missing");
    fs::rename(sharded.path().join(INDEX), sharded.path().join("pytorch_model.bin")).unwrap();
    assert_fails(Model::load(&sharded, &in_f32()), "pickles");
}

#[test]
fn edited_tokenizers_give_transformers_tokens() {
    let (text, named) = (recorded("text"), recorded("named"));
    for (model, case) in cases("tokenizers") {
        fs::write(model.path().join("chat_template.jinja"), named.as_str().unwrap()).unwrap();
        for model in [converted(&model), model] {
            let tokenizer = Tokenizer::load(&model).unwrap();
            let ids = tokenizer.encode(text.as_str().unwrap()).unwrap();
            assert_eq!(json!(ids), case["ids"], "{}", case["edits"]);
            assert_eq!(tokenizer.decode(&ids).unwrap(), case["decoded"], "{}", case["edits"]);
            assert_eq!(prompt(&ChatTemplate::load(&model).unwrap(), json!({})), case["named"], "{}", case["edits"]);
        }
    }
}

#[test]
fn the_template_is_the_one_that_transformers_takes_also_after_converting() {
    let processors = copy("chat");
    fs::remove_file(processors.path().join("chat_template.jinja")).unwrap();
    edit(&processors, "chat_template.json", json!({"chat_template": "a processor's"}));
    let processors = (processors, json!({"prompts": ["a processor's", "a processor's"]}));
    for (model, case) in cases("templates").into_iter().chain([processors]) {
        for model in [converted(&model), model] {
            let template = ChatTemplate::load(&model).unwrap();
            let prompts = [json!({}), json!({"tools": []})].map(|variables| prompt(&template, variables));
            assert_eq!(json!(prompts), case["prompts"], "{}", case["edits"]);
        }
    }
}

#[test]
fn the_users_template_takes_the_place_of_all_of_the_models() {
    let (model, scratch, mut options) = (copy("chat"), TempDir::new().unwrap(), in_f32());
    fs::create_dir(model.path().join("additional_chat_templates")).unwrap();
    fs::write(model.path().join("additional_chat_templates/tool_use.jinja"), "for tools").unwrap();
    fs::write(scratch.path().join("mine.txt"), "\u{feff}mine{{ eos_token }}\r\n").unwrap();
    edit(&scratch, "mine.json", json!({"chat_template": "mine{{ eos_token }}"}));
    for name in ["mine.txt", "mine.json"] {
        options.chat_template = Some(scratch.path().join(name));
        let out = TempDir::new().unwrap();
        convert(&model, &out, &options, unwatched).unwrap();
        for generator in [Generator::load(&model, &options).unwrap(), fixtures::generator(&out)] {
            assert_eq!(prompt(generator.template(), json!({"tools": []})), "mine</s>");
        }
    }
    fs::write(scratch.path().join("name"), "chatml").unwrap();
    for (name, mention) in [("name", "no chat template in Jinja"), ("absent", "absent: the file is missing")] {
        options.chat_template = Some(scratch.path().join(name));
        assert_fails(Generator::load(&model, &options), mention);
    }
}

#[test]
fn templates_spell_indent_and_escape_as_jinja_does() {
    for (source, expected) in Vec::<(String, String)>::deserialize(recorded("spellings")).unwrap() {
        assert_eq!(prompt(&ChatTemplate::new(&source, &[]), recorded("floats")), expected, "{source}");
    }
}

#[test]
fn generation_settings_are_followed_or_refused_by_name() {
    let with = |file: &str, fields: Value| {
        let model = copy("chat");
        edit(&model, file, fields);
        model
    };
    for file in ["generation_config.json", "config.json"] {
        let model = with(file, json!({"do_sample": true, "top_p": 0.5, "stop_strings": "END", "num_beams": 1}));
        edit(&model, file, json!({"eos_token_id": [1.0, 2.0]}));
        for model in [converted(&model), model] {
            let options = fixtures::generator(model).default_options();
            let sampling = options.sampling;
            assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), (1.0, 50, 0.5));
            assert_eq!((options.stop, options.end_tokens), (vec!["END".to_owned()], vec![1, 2]));
        }
        for (field, value) in
            [("num_beams", json!(4)), ("begin_suppress_tokens", json!([3])), ("typical_p", json!(0.9))]
        {
            let model = with(file, json!({"do_sample": true, field: value}));
            assert_fails(Generator::load(model, &in_f32()), &format!("{file}: `{field}` is {value}"));
        }
    }
    let unused = with("generation_config.json", json!({"typical_p": 0.9, "suppress_tokens": [], "min_length": 1}));
    edit(&unused, "config.json", json!({"do_sample": true}));
    assert_eq!(fixtures::generator(unused).default_options().sampling.temperature, 0.0);
}

#[test]
fn the_models_stop_strings_end_a_chat_reply() {
    let model = copy("chat");
    edit(&model, "generation_config.json", json!({"stop_strings": ["User:"]}));
    let mut conversation = Conversation::default();
    conversation.messages = vec![Message::user("?")];
    let (_, mut parser) = ChatFormat::new(&fixtures::generator(model)).request(&conversation).unwrap();
    assert_eq!(parser.push("Fine.User: and"), [ReplyPart::Content("Fine.".to_owned())]);
}

#[test]
fn a_converted_folder_is_never_named_as_a_file_of_weights() {
    let scratch = TempDir::new().unwrap();
    for name in ["mine.gguf", "mine.Q4_K_M.GGUF", "mine.gguf/", "model.safetensors"] {
        assert_fails(convert(folder("llama"), scratch.path().join(name), &in_f32(), unwatched), "is a folder");
    }
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    convert(folder("llama"), scratch.path().join("mine-1.5b"), &in_f32(), unwatched).unwrap();
}

#[cfg(unix)]
#[test]
fn a_template_that_cannot_be_read_stops_a_conversion() {
    let (model, out) = (copy("chat"), TempDir::new().unwrap());
    let path = model.path().join("chat_template.jinja");
    fs::remove_file(&path).unwrap();
    std::os::unix::fs::symlink("../blobs/gone", path).unwrap();
    assert_fails(convert(&model, &out, &in_f32(), unwatched), "chat_template.jinja: it is a link");
    assert_eq!(out.path().read_dir().unwrap().count(), 0);
}
