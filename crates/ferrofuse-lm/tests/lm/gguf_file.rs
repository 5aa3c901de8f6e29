//! Edits a GGUF file. Its tensors are written back as `f32`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ferrofuse::io::{self, GgufValue};
use ferrofuse::{Array, DType};
use tempfile::TempDir;

use crate::fixtures::folder;

const ALIGNMENT: usize = 32;

pub struct GgufFile {
    pub metadata: BTreeMap<String, GgufValue>,
    pub tensors: BTreeMap<String, Array>,
    scratch: TempDir,
}

impl GgufFile {
    pub fn open(name: &str) -> GgufFile {
        let io::Gguf { metadata, arrays: mut tensors, quantized, .. } = io::load_gguf(folder(name)).unwrap();
        tensors.extend(quantized.into_iter().map(|(name, packed)| (name, packed.dequantize())));
        GgufFile { metadata, tensors, scratch: TempDir::new().unwrap() }
    }

    pub fn set(&mut self, key: &str, value: GgufValue) -> &mut GgufFile {
        self.metadata.insert(key.to_owned(), value);
        self
    }

    pub fn set_text(&mut self, key: &str, text: &str) -> &mut GgufFile {
        self.set(key, GgufValue::String(text.to_owned()))
    }

    /// Gives a token another spelling and type.
    pub fn set_token(&mut self, id: usize, spelling: &str, kind: i64) -> &mut GgufFile {
        for (key, value) in &mut self.metadata {
            match (key.as_str(), value) {
                ("tokenizer.ggml.tokens", GgufValue::Strings(tokens)) => tokens[id] = spelling.to_owned(),
                ("tokenizer.ggml.token_type", GgufValue::Integers(kinds)) => kinds[id] = kind,
                _ => {}
            }
        }
        self
    }

    /// Writes a new file, which lasts as long as this value.
    pub fn save(&self) -> PathBuf {
        let mut header = b"GGUF\x03\0\0\0".to_vec();
        header.extend([self.tensors.len(), self.metadata.len()].into_iter().flat_map(count));
        for (key, value) in &self.metadata {
            header.extend([text(key), typed(value)].concat());
        }
        let mut data = Vec::new();
        for (name, tensor) in &self.tensors {
            header.extend(text(name).into_iter().chain((tensor.ndim() as u32).to_le_bytes()));
            header.extend(tensor.shape().iter().rev().copied().flat_map(count));
            header.extend(0u32.to_le_bytes().into_iter().chain(count(data.len())));
            data.extend(tensor.astype(DType::F32).to_bytes().unwrap());
            data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
        }
        header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
        let path = self.scratch.path().join(format!("{}.gguf", self.scratch.path().read_dir().unwrap().count()));
        std::fs::write(&path, [header, data].concat()).unwrap();
        path
    }
}

fn count(count: usize) -> [u8; 8] {
    (count as u64).to_le_bytes()
}

fn text(text: &str) -> Vec<u8> {
    [&count(text.len()), text.as_bytes()].concat()
}

/// The number of a value's type, and then the value.
fn typed(value: &GgufValue) -> Vec<u8> {
    let list =
        |kind: u32, items: Vec<Vec<u8>>| (9, [&kind.to_le_bytes()[..], &count(items.len()), &items.concat()].concat());
    let (kind, bytes): (u32, Vec<u8>) = match value {
        GgufValue::Bool(flag) => (7, vec![u8::from(*flag)]),
        GgufValue::String(string) => (8, text(string)),
        GgufValue::Integer(integer) => (11, integer.to_le_bytes().to_vec()),
        GgufValue::Float(float) => (12, float.to_le_bytes().to_vec()),
        GgufValue::Strings(strings) => list(8, strings.iter().map(|string| text(string)).collect()),
        GgufValue::Integers(integers) => list(11, integers.iter().map(|x| x.to_le_bytes().to_vec()).collect()),
        GgufValue::Floats(floats) => list(12, floats.iter().map(|x| x.to_le_bytes().to_vec()).collect()),
        other => panic!("{other:?} is in no fixture"),
    };
    [&kind.to_le_bytes()[..], &bytes].concat()
}
