//! A model with experts in each quantised form that others publish. `scripts/make_quantized_models.py` makes them.

use std::fs;
use std::path::PathBuf;

use ferrofuse::{Array, DType, Format, io, s};
use ferrofuse_lm::{LoadOptions, Model, convert};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{self, assert_close, assert_fails, folder, in_f32, reference, relative_error, unwatched};
use crate::formats::{format_of, logits};

const QUERIES: &str = "model.layers.0.self_attn.q_proj";

fn path(name: &str) -> PathBuf {
    folder(&format!("quantized/{name}"))
}

fn affine(bits: usize, group: usize) -> Format {
    Format::Affine { bits, group }
}

/// Checks the logits against the reference's, and that these layers stay packed in these formats.
fn check(name: &str, formats: &[(&str, Format)]) {
    let (tokens, expected) = reference(&format!("quantized/{}", name.trim_end_matches("/model.gguf")));
    assert_close(&logits(path(name), &in_f32(), &tokens), &expected);
    for dtype in [DType::BF16, DType::F16] {
        let mut options = LoadOptions::default();
        options.dtype = Some(dtype);
        let error = relative_error(&logits(path(name), &options, &tokens), &expected);
        assert!(error < 0.1, "{dtype}: {error}");
    }
    let model = Model::load(path(name), &in_f32()).unwrap();
    for &(layer, format) in formats {
        assert_eq!(format_of(&model, layer), Some(format), "{layer}");
    }
    assert_eq!(Model::plan(path(name), &in_f32()).unwrap().weight_bytes, model.weight_bytes());
}

/// A copy of a folder with some fields of its `quantization_config` changed.
fn with_settings(name: &str, fields: Value) -> TempDir {
    let copy = fixtures::copy(&format!("quantized/{name}"));
    let mut settings = fixtures::read_json(&copy.path().join("config.json"))["quantization_config"].take();
    settings.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    fixtures::edit(&copy, "config.json", json!({"quantization_config": settings}));
    copy
}

/// Loads a copy of a folder with one part of its queries' weight changed.
fn with_part(name: &str, part: &str, change: impl FnOnce(&Array) -> Array) -> ferrofuse_lm::Result<Model> {
    let copy = with_settings(name, json!({}));
    fixtures::edit_tensor(&copy.path().join("model.safetensors"), &format!("{QUERIES}.{part}"), change);
    Model::load(copy, &in_f32())
}

#[test]
fn a_gguf_file_of_grids_and_small_floats_gives_the_logits_of_its_decoded_weights() {
    use Format::*;
    let attention = [("q_proj", IQ2_XXS), ("k_proj", IQ2_XS), ("v_proj", IQ2_S), ("o_proj", MXFP4)];
    let others =
        [("embed_tokens", IQ3_S), ("lm_head", IQ3_XXS), ("gate_proj", IQ1_S), ("up_proj", IQ1_M), ("down_proj", NVFP4)];
    check("gguf/model.gguf", &[&attention[..], &others].concat());
}

#[test]
fn the_float_modes_of_mlx_give_mlx_lms_logits() {
    use Format::*;
    let formats = [
        ("embed_tokens", Mxfp4Planar),
        ("q_proj", NVFP4),
        ("o_proj", Mxfp8),
        ("up_proj", Mxfp4Planar),
        ("down_proj", NVFP4),
    ];
    check("mlx", &formats);
}

#[test]
fn fp8_in_blocks_gives_transformers_logits() {
    check("fp8", &[("q_proj", Format::Fp8 { group: 32 }), ("experts.up_proj", Format::Fp8 { group: 32 })]);
    check("fp8-stacked", &[("o_proj", Format::Fp8 { group: 32 }), ("experts.up_proj", Format::Fp8 { group: 64 })]);
}

#[test]
fn awq_and_gptq_are_repacked_exactly() {
    check("awq", &[("q_proj", affine(4, 32)), ("experts.down_proj", affine(4, 32))]);
    for name in ["gptq", "gptq-asymmetric"] {
        check(name, &[("v_proj", affine(8, 64)), ("o_proj", affine(4, 32)), ("experts.gate_proj", affine(4, 64))]);
    }
}

#[test]
fn gptqs_second_version_stores_zero_points_as_they_are() {
    let copy = with_settings("gptq", json!({"checkpoint_format": "gptq_v2"}));
    let file = copy.path().join("model.safetensors");
    let mut tensors = io::load_safetensors(&file).unwrap();
    for (name, zeros) in tensors.iter_mut().filter(|(name, _)| name.ends_with(".qzeros")) {
        let middles = if name.contains("v_proj") { 0x8080_8080u32 } else { 0x8888_8888 };
        *zeros = Array::full(zeros.shape(), middles).bitcast(DType::I32);
    }
    io::save_safetensors(file, tensors).unwrap();
    let (tokens, expected) = reference("quantized/gptq");
    assert_close(&logits(&copy, &in_f32(), &tokens), &expected);
}

#[test]
fn compressed_tensors_give_the_logits_of_their_decompressed_weights() {
    use Format::*;
    check("compressed-integers", &[("q_proj", affine(8, 32)), ("k_proj", affine(4, 64)), ("down_proj", affine(4, 32))]);
    let fp8 = [("q_proj", Fp8 { group: 64 }), ("k_proj", Fp8 { group: 32 }), ("v_proj", Fp8 { group: 32 })];
    let others = [("o_proj", Mxfp4Planar), ("up_proj", Fp8 { group: 64 }), ("gate_proj", NVFP4)];
    check("compressed-floats", &[fp8, others].concat());
}

#[test]
fn what_cannot_be_read_exactly_is_refused_by_name() {
    let settings = [
        ("awq", json!({"quant_method": "bitsandbytes"}), "bitsandbytes"),
        ("awq", json!({"version": "GEMV"}), "gemv"),
        ("gptq", json!({"bits": 3}), "3 bits"),
        ("gptq", json!({"checkpoint_format": "marlin"}), "marlin"),
        ("compressed-integers", json!({"format": "int-quantized"}), "int-quantized"),
        ("compressed-integers", json!({"transform_config": {"config_groups": {}}}), "transform_config"),
        ("compressed-integers", json!({"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparse-24"),
    ];
    for (name, fields, mention) in settings {
        assert_fails(Model::load(with_settings(name, fields), &in_f32()), mention);
    }
    assert_fails(with_part("gptq", "g_idx", |groups| groups.slice_update(s![5], 1)), "act-order");
    assert_fails(with_part("gptq", "bias", |bias| bias + 1), "q_proj.bias");
    assert_fails(with_part("awq", "scales", |scales| scales.tile(&[2, 1])), "groups of 16");
}

#[test]
fn parts_of_the_wrong_shape_or_type_are_errors() {
    let parts = [
        ("awq", &["qweight", "qzeros", "scales"][..]),
        ("gptq", &["qweight", "qzeros", "scales", "g_idx"]),
        ("compressed-integers", &["weight_packed", "weight_scale", "weight_zero_point"]),
        ("mlx", &["weight", "scales"]),
    ];
    let changes: [fn(&Array) -> Array; 5] = [
        |x| x.slice(s![1..]),
        |x| x.t().slice(s![1..]).t().tile(&[3]),
        |x| x.slice(s![..0]),
        |x| x.expand_dims(0),
        |x| x.astype(DType::I16),
    ];
    for (name, part) in parts.iter().flat_map(|(name, parts)| parts.iter().map(move |part| (name, part))) {
        for (index, change) in changes.iter().enumerate() {
            let message = with_part(name, part, change).err().map(|error| error.to_string()).unwrap_or_default();
            assert!(message.contains(QUERIES), "change {index} of {name}'s {part}: {message:?}");
        }
    }
}

#[test]
fn a_missing_part_is_named() {
    let asymmetric = json!({"config_groups": {"all": {"weights": {"num_bits": 4, "symmetric": false}}}});
    let mixed = json!({"config_groups": {
        "most": {"targets": ["Linear"], "weights": {"num_bits": 4, "symmetric": true}},
        "some": {"targets": ["re:.*down_proj$"], "weights": {"num_bits": 4, "symmetric": false}},
    }});
    let of_another_class = json!({"config_groups": {
        "all": {"targets": ["ExpertLinear"], "weights": {"num_bits": 4, "symmetric": false}},
    }});
    for (name, settings, part) in [
        ("compressed-integers", asymmetric, "weight_zero_point"),
        ("compressed-integers", mixed, "experts.1.down_proj.weight_zero_point"),
        ("compressed-integers", of_another_class, "weight_zero_point"),
        ("mlx", json!({}), "global_scale"),
        ("fp8", json!({}), "weight_scale_inv"),
    ] {
        let copy = with_settings(name, settings);
        let file = copy.path().join("model.safetensors");
        let mut tensors = ferrofuse::io::load_safetensors_with_float8(&file).unwrap();
        tensors.retain(|name, _| !name.ends_with(part));
        ferrofuse::io::save_safetensors(&file, tensors).unwrap();
        fixtures::assert_fails(Model::load(copy, &in_f32()), &format!("{part}` is missing"));
    }
}

#[test]
fn a_config_alone_tells_the_formats_for_a_plan_and_for_random_weights() {
    let mut random = in_f32();
    random.random_weights = true;
    for name in ["awq", "gptq", "fp8", "mlx", "compressed-integers", "compressed-floats"] {
        let copy = with_settings(name, json!({}));
        fs::remove_file(copy.path().join("model.safetensors")).unwrap();
        let (real, made_up) = (Model::load(path(name), &in_f32()).unwrap(), Model::load(&copy, &random).unwrap());
        assert_eq!(format_of(&made_up, "q_proj"), format_of(&real, "q_proj"), "{name}");
        assert_eq!(Model::plan(&copy, &random).unwrap().weight_bytes, made_up.weight_bytes(), "{name}");
        assert!(logits(&copy, &random, &[1, 2, 3]).iter().all(|logit| logit.abs() < 100.0), "{name}");
    }
}

#[test]
fn converting_decodes_each_form() {
    for name in ["awq", "fp8", "mlx"] {
        let (out, (tokens, expected)) = (TempDir::new().unwrap(), reference(&format!("quantized/{name}")));
        convert(path(name), &out, &in_f32(), unwatched).unwrap();
        assert_close(&logits(&out, &in_f32(), &tokens), &expected);
    }
}
