//! Qwen4's sparse attention and its table of n-grams read no more than they need, in every form of file.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;

use ferrofuse::io::{self, GgufValue};
use ferrofuse::{Array, DType, Tree, eval, random, s};
use ferrofuse_lm::{Batch, Cache, CacheSize, Model, convert};
use serde_json::json;
use tempfile::TempDir;

use crate::families::{assert_is, with_config, with_tensors, with_tokenizer};
use crate::fixtures::{
    self, assert_close, assert_fails, edit, folder, in_f32, logits_of, reference, relative_error, unwatched,
};
use crate::formats::logits;

const FLASH_NEXT: &str = "qwen4-exp";
const PLE: &str = "model.language_model.layers.2.ple";
const SHARDS: usize = 12;

type Named = BTreeMap<String, Array>;

fn embedding(part: &str) -> String {
    format!("{PLE}.ple_embedding.{part}")
}

fn shard(number: usize) -> String {
    embedding(&format!("ngram_embedding.shard_{number}.weight"))
}

#[test]
fn a_step_reads_the_values_of_its_chosen_blocks_alone() {
    // The fixture chooses 4 blocks of 3 tokens, and the step's token starts the eleventh.
    let (model, (tokens, expected)) = (fixtures::model("qwen4"), reference("qwen4"));
    let pass = |range: std::ops::Range<usize>, cache: &mut Cache| {
        let batch = Batch::new(Array::from([range.end as i32]), Array::arange(11).expand_dims(0));
        let ids = Array::from_slice(&tokens[range.clone()], &[1, range.len()]);
        model.decoder().logits(&model.decoder().forward_cached(&ids, &batch, cache)).to_vec::<f32>().unwrap()
    };
    let mut cache = Cache::new(&model, CacheSize::new(11, 3, 1));
    pass(0..30, &mut cache);
    eval(&cache).unwrap();
    let is_read = |&block: &usize| {
        let mut spoilt = cache.clone();
        spoilt.visit_mut(&mut |array| {
            if array.shape() == [11, 2, 3, 16] {
                *array = array.slice_update(s![block], f32::NAN);
            }
        });
        let error = relative_error(&pass(30..31, &mut spoilt), &expected[30 * 37..][..37]);
        assert!(error.is_nan() || error < 1e-4, "{error:e}");
        error.is_nan()
    };
    assert_eq!((0..10).filter(is_read).count(), 4);
}

#[test]
fn a_long_prompt_gathers_its_blocks_and_equals_one_pass_under_a_mask() {
    let model = fixtures::model("qwen4");
    let tokens: Vec<u32> = (0..330u32).map(|index| (index * index / 7 + index) % 37).collect();
    let (decoder, ids) = (model.decoder(), Array::from_slice(&tokens, &[1, 330]));
    let mut cache = Cache::new(&model, CacheSize::new(6, 64, 1));
    let batch = Batch::new(Array::from([330]), Array::from_slice(&[4, 0, 5, 2, 1, 3], &[1, 6]));
    let [gathered, masked] = [decoder.forward_cached(&ids, &batch, &mut cache), decoder.forward(&ids)];
    assert_close(&gathered.to_vec().unwrap(), &masked.to_vec().unwrap());
}

/// The file has a hole where its first shard is, so it takes no room.
#[test]
#[cfg(unix)]
fn a_table_of_20_gb_takes_no_memory() {
    const ROWS: u64 = 2_000_000_000;
    let model = with_tensors(FLASH_NEXT, |tensors| {
        for number in (0..SHARDS).rev() {
            let rows = tensors.remove(&shard(number)).unwrap();
            tensors.insert(shard(number + 1), rows);
        }
        tensors.entry(embedding("ngram_heads_offsets")).and_modify(|offsets| *offsets = &*offsets + ROWS);
    });
    let path = |number: usize| model.path().join(format!("model-0000{number}-of-00002.safetensors"));
    fs::rename(model.path().join("model.safetensors"), path(1)).unwrap();
    let header = json!({shard(0): {"dtype": "BF16", "shape": [ROWS, 5], "data_offsets": [0, ROWS * 10]}}).to_string();
    let mut file = fs::File::create(path(2)).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len(8 + header.len() as u64 + ROWS * 10).unwrap();

    let (device, mut options) = (ferrofuse::Device::current().new_stream(), in_f32());
    (options.device, options.context) = (Some(device.clone()), Some(100));
    let (tokens, expected) = reference(FLASH_NEXT);
    assert_close(&logits(&model, &options, &tokens), &expected);
    assert!(device.memory().peak < 64 << 20, "{:?}", device.memory());
    assert_eq!(Model::plan(&model, &options).unwrap(), Model::plan(folder(FLASH_NEXT), &options).unwrap());
}

#[test]
fn a_table_in_8_bit_floats_gives_the_logits_of_its_values() {
    let codes = |number: usize| (0..50).map(move |at| ((number * 50 + at) * 37 % 120 + at % 2 * 128) as u8);
    let value = |code: u8| {
        let (exponent, fraction) = (i32::from((code >> 3) & 15), f32::from(code & 7) / 8.0);
        let size = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f32.powi(exponent - 7) };
        if code < 128 { size } else { -size }
    };
    let with_shards = |rows: &dyn Fn(usize) -> Array, scale: Option<f32>| {
        with_tensors(FLASH_NEXT, |tensors| {
            tensors.extend((0..SHARDS).map(|number| (shard(number), rows(number))));
            tensors.extend(scale.map(|scale| (embedding("ngram_embedding.weight_scale"), Array::from([scale]))));
        })
    };
    let values = |number| Array::from_slice(&Vec::from_iter(codes(number).map(|code| value(code) * 0.03)), &[10, 5]);
    let packed = with_shards(&|number| Array::from_slice(&Vec::from_iter(codes(number)), &[10, 5]), Some(0.03));
    assert_fails(Model::load(&packed, &in_f32()), "holds u8");
    edit(&packed, "config.json", json!({"quantization_config": {"quant_method": "fp8"}}));
    let tokens = &reference(FLASH_NEXT).0[..20];
    assert_close(&logits_of(&packed, &in_f32(), tokens), &logits_of(with_shards(&values, None), &in_f32(), tokens));
}

#[test]
fn llama_cpps_file_and_our_conversions_give_transformers_logits() {
    const RATIOS: &str = "qwen4exp.attention.compress_ratios";
    let mut file = with_tokenizer("qwen4-exp.gguf");
    assert_is(FLASH_NEXT, file.save());
    file.set(RATIOS, GgufValue::Integers(vec![0, 4, 0]));
    let read = |folder: &std::path::Path| io::load_safetensors(folder.join("model.safetensors")).unwrap();
    for (name, source) in [(FLASH_NEXT, file.save()), ("qwen4-moe", folder("qwen4-moe"))] {
        let out = TempDir::new().unwrap();
        convert(&source, &out, &in_f32(), unwatched).unwrap();
        assert_is(name, &out);
        if source.is_dir() {
            let shapes = |all: Named| Vec::from_iter(all.into_iter().map(|(name, x)| (name, x.shape().to_vec())));
            assert_eq!(shapes(read(out.path())), shapes(read(&source)));
        }
    }
    assert_fails(Model::load(file.set(RATIOS, GgufValue::Integers(vec![0, 5, 0])).save(), &in_f32()), "is 5");
}

#[test]
fn convert_quantises_a_table_which_then_stays_packed_in_its_file() {
    let noise = |shape: &[usize], seed| random::normal(&random::key(seed), shape, DType::F32) * 0.2;
    let wide = with_tensors(FLASH_NEXT, |tensors| {
        tensors.extend((0..SHARDS).map(|number| (shard(number), noise(&[10, 32], number as u64))));
        tensors.insert(format!("{PLE}.key_proj.weight"), noise(&[60, 128], 20));
        tensors.insert(format!("{PLE}.value_proj.weight"), noise(&[20, 128], 21));
    });
    let mut config = fixtures::read_json(&wide.path().join("config.json"));
    config["text_config"]["ple_embed_dim"] = json!(128);
    edit(&wide, "config.json", config);
    let (out, mut options) = (TempDir::new().unwrap(), in_f32());
    (options.bits, options.group_size) = (Some(8), 32);
    convert(&wide, &out, &options, unwatched).unwrap();
    let written = io::load_safetensors(out.path().join("model.safetensors")).unwrap();
    assert_eq!((written[&shard(11)].dtype(), written[&shard(11)].shape()), (DType::U32, &[10, 8][..]));

    // Loading with bits leaves a table alone, so the reference gets one that has been through the same rounding.
    let path = wide.path().join("model.safetensors");
    for number in 0..SHARDS {
        fixtures::edit_tensor(&path, &shard(number), |rows| rows.quantize(8, 32).dequantize());
    }
    let tokens = &reference(FLASH_NEXT).0[..20];
    assert_close(&logits_of(&out, &in_f32(), tokens), &logits_of(&wide, &options, tokens));
}

#[test]
fn a_table_that_cannot_be_followed_is_refused_by_name() {
    let changed = |change: &dyn Fn(&mut Named)| Model::load(with_tensors(FLASH_NEXT, change), &in_f32());
    assert_fails(changed(&|tensors| drop(tensors.remove(&shard(11)))), "has 110 rows, but its heads need 120");
    assert_fails(changed(&|tensors| drop(tensors.remove(&embedding("layer_multipliers")))), "layer_multipliers");
    let retyped = |tensors: &mut Named| drop(tensors.insert(shard(3), Array::zeros(&[10, 5], DType::F32)));
    assert_fails(changed(&retyped), "differ in shape or type");
    for (field, value) in [
        ("ple_layer_ids", json!([2])),
        ("ple_layer_ids", json!([0])),
        ("ple_embed_dim", json!(21)),
        ("ple_conv_kernel_size", json!(7)),
        ("ngram_size", json!(1)),
        ("eos_token_id", json!(null)),
        ("indexer_budget", json!(null)),
    ] {
        assert_fails(Model::load(with_config(FLASH_NEXT, json!({field: value})), &in_f32()), &format!("`{field}`"));
    }
}
