//! Damages GGUF, `.npy` and config files at random. No reader may panic, hang, or allocate out of proportion.
//!
//! `FERROFUSE_FUZZ_SECONDS` damages each file for that long instead of for 100 rounds.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, Instant};

use ferrofuse::{Array, Device, io};
use ferrofuse_lm::{ChatTemplate, Model, Tokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{self, folder, in_f32};

/// The files are below 1 MiB, and reading one builds a model's graph besides.
const MAX_BYTES: u64 = 128 << 20;
const EDGES: [u64; 10] = [0, 1, 3, 255, 1 << 16, 1 << 24, 1 << 28, u32::MAX as u64, 1 << 63, u64::MAX];

struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }

    fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len())]
    }

    /// A copy with a few changes within its first `header` bytes.
    fn damage(&mut self, file: &[u8], header: usize) -> Vec<u8> {
        let mut bytes = file.to_vec();
        for _ in 0..=self.below(2) {
            let at = self.below(header.min(bytes.len() - 8));
            match self.below(8) {
                0 => return bytes[..at].to_vec(),
                1 => drop(bytes.remove(at)),
                2 => bytes[at..at + 8].copy_from_slice(&self.pick(&EDGES).to_le_bytes()),
                3 => drop(bytes.splice(at..at, self.pick(&EDGES).to_string().bytes())),
                4 => bytes[at] = self.below(256) as u8,
                _ => bytes[at] ^= 1 << self.below(8),
            }
        }
        bytes
    }

    /// Replaces one value, at any depth.
    fn replace(&mut self, value: &mut Value) {
        let inner: Vec<&mut Value> = match value {
            Value::Object(fields) => fields.values_mut().collect(),
            Value::Array(items) => items.iter_mut().collect(),
            _ => Vec::new(),
        };
        let count = inner.len();
        match inner.into_iter().nth(self.below(count + 1)) {
            Some(inner) => self.replace(inner),
            None if self.below(2) == 0 => *value = json!(self.pick(&EDGES)),
            None => {
                *value = self.pick(&[json!(null), json!(-1), json!(1e300), json!(0.5), json!("x"), json!([[]])]).clone()
            }
        }
    }
}

/// Has `read`, which says whether it accepts a file, read what `make` writes to `path`.
fn fuzz(path: &Path, make: impl Fn(&mut Dice) -> Vec<u8>, read: impl Fn() -> bool) {
    let seconds = std::env::var("FERROFUSE_FUZZ_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    let (end, mut outcomes) = (Instant::now() + Duration::from_secs(seconds), [0, 0]);
    for seed in (0..).take_while(|&seed| seed < 100 || Instant::now() < end) {
        fs::remove_file(path).ok();
        fs::write(path, make(&mut Dice(seed))).unwrap();
        let mut accepted = None;
        let used = allocation_counter::measure(|| {
            accepted = catch_unwind(AssertUnwindSafe(|| Device::cpu().scope(&read))).ok();
        });
        outcomes[usize::from(accepted.unwrap_or_else(|| panic!("seed {seed} panics")))] += 1;
        assert!(used.bytes_max < MAX_BYTES, "seed {seed} takes {} bytes", used.bytes_max);
    }
    println!("{} refused and {} accepted", outcomes[0], outcomes[1]);
    assert!(!outcomes.contains(&0));
}

#[test]
fn gguf_files() {
    let copy = fixtures::copy("gguf");
    for name in ["hybrid-Q8_0.gguf", "chat-BF16-00001-of-00002.gguf", "sentencepiece.gguf"] {
        let (path, file) = (copy.path().join(name), fs::read(folder("gguf").join(name)).unwrap());
        let read = || {
            let tokens = Tokenizer::load(&path).and_then(|tokenizer| tokenizer.decode(&tokenizer.encode("the é 12")?));
            Model::plan(&path, &in_f32()).is_ok() | (ChatTemplate::load(&path).is_ok() & tokens.is_ok())
        };
        fuzz(&path, |dice| dice.damage(&file, 9000), read);
    }
}

#[test]
fn npy_files() {
    let scratch = TempDir::new().unwrap();
    let path = scratch.path().join("array.npy");
    io::save_npy(&path, &Array::arange(24).reshape(&[2, 3, 4])).unwrap();
    let file = fs::read(&path).unwrap();
    fuzz(&path, |dice| dice.damage(&file, 160), || io::load_npy(&path).and_then(|array| array.to_bytes()).is_ok());
}

fn all_configs() -> [Value; 8] {
    let names = ["llama", "mistral", "qwen2", "qwen3", "qwen3-moe", "qwen3.5", "qwen3.5-moe", "mlx"];
    names.map(|name| fixtures::read_json(&folder(name).join("config.json")))
}

#[test]
fn no_size_in_a_config_is_allocated_to_plan_it() {
    let scratch = TempDir::new().unwrap();
    for config in all_configs() {
        for (field, _) in config.as_object().unwrap().iter().filter(|(_, value)| value.is_u64()) {
            let mut config = config.clone();
            config[field] = json!(1 << 28);
            fs::write(scratch.path().join("config.json"), config.to_string()).unwrap();
            let used = allocation_counter::measure(|| drop(Device::cpu().scope(|| Model::plan(&scratch, &in_f32()))));
            assert!(used.bytes_max < MAX_BYTES, "`{field}` takes {} bytes in {config}", used.bytes_max);
        }
    }
}

#[test]
fn configs() {
    let (configs, scratch) = (all_configs(), TempDir::new().unwrap());
    let make = |dice: &mut Dice| {
        let mut config = dice.pick(&configs).clone();
        (0..=dice.below(2)).for_each(|_| dice.replace(&mut config));
        let text = format!("{config:#}         ").into_bytes();
        if dice.below(4) == 0 { dice.damage(&text, text.len()) } else { text }
    };
    fuzz(&scratch.path().join("config.json"), make, || Model::plan(&scratch, &in_f32()).is_ok());
}
