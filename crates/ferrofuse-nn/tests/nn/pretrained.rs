//! Loading what PyTorch saved.

use std::path::Path;

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType, io, random};
use ferrofuse_nn::activations::relu;
use ferrofuse_nn::{BatchNorm, Conv2d, Dropout, Module, MultiHeadAttention, Parameters, Sequential};

use crate::pytorch::{check, recorded};

const F32: DType = DType::F32;

#[derive(Module)]
struct Network {
    stem: Sequential,
    attention: MultiHeadAttention,
}

impl Network {
    fn new() -> Network {
        let key = random::key(0);
        let stem = Sequential::new()
            .then(Conv2d::random(&key, 3, 4, [3, 3], true, F32))
            .then(BatchNorm::new(4, 1e-5, 0.1, F32))
            .then_fn(relu)
            .then(Dropout::new(0.5))
            .then(Conv2d::random(&key, 4, 4, [1, 1], true, F32));
        Network { stem, attention: MultiHeadAttention::random(&key, 4, 2, true, F32) }
    }

    fn forward(&self, x: &Array) -> Array {
        let tokens = self.stem.forward(x).flatten_axes(1, 2);
        self.attention.forward(&tokens, &tokens, &tokens, &AttentionOptions::new())
    }
}

fn write_index(folder: &Path, shards: [&str; 2]) {
    let index = format!(r#"{{"metadata": {{}}, "weight_map": {{"a": {:?}, "b": {:?}}}}}"#, shards[0], shards[1]);
    std::fs::write(folder.join("model.safetensors.index.json"), index).unwrap();
}

#[test]
fn a_file_a_folder_and_shards_give_pytorchs_result() {
    let ([whole, sharded], tensors) = ([(); 2].map(|()| tempfile::tempdir().unwrap()), recorded("pretrained.file"));
    let file = whole.path().join("model.safetensors");
    tensors.save(&file).unwrap();
    let (first, second): (Parameters, Parameters) = tensors.into_iter().partition(|(name, _)| name.starts_with("stem"));
    first.save(sharded.path().join("1.safetensors")).and(second.save(sharded.path().join("2.safetensors"))).unwrap();
    write_index(sharded.path(), ["1.safetensors", "2.safetensors"]);
    for path in [&file, whole.path(), sharded.path()] {
        let mut network = Network::new();
        assert_eq!(network.load_pretrained(path).unwrap().to_string(), "none missing, none left over");
        check("pretrained", |x| network.forward(x));
    }
}

#[test]
fn the_report_names_what_only_one_side_has() {
    let file = tempfile::NamedTempFile::new().unwrap();
    recorded("pretrained.file").save(file.path()).unwrap();
    let adapt = |name: &str, tensor| (name != "stem.0.bias").then(|| (name.replace("4.bias", "5.bias"), tensor));
    let report = Network::new().load_pretrained_with(file.path(), adapt).unwrap();
    assert_eq!(report.missing, ["stem.0.bias", "stem.4.bias"]);
    assert_eq!(report.unexpected, ["stem.5.bias"]);
    let error = report.require_complete().unwrap_err();
    assert!(error.message().ends_with("2 missing (stem.0.bias, stem.4.bias), 1 left over (stem.5.bias)"), "{error}");
}

#[test]
fn a_checkpoint_that_cannot_be_right_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let refusal = || Network::new().load_pretrained(folder.path()).unwrap_err().to_string();
    assert!(refusal().contains("neither model.safetensors nor"));
    write_index(folder.path(), ["1.safetensors", "../2.safetensors"]);
    assert!(refusal().contains("is not a file in this folder"));
    write_index(folder.path(), ["1.safetensors", "2.safetensors"]);
    let save = |file: &str| io::save_safetensors(folder.path().join(file), [("stem.0.bias", Array::zeros(&[5], F32))]);
    save("1.safetensors").and(save("2.safetensors")).unwrap();
    assert!(refusal().contains("two tensors are called `stem.0.bias`"));
    save("model.safetensors").unwrap();
    assert!(refusal().contains("`stem.0.bias` has the shape [4], but [5] was given"));
}
