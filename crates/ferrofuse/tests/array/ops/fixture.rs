//! The inputs and expected results that `scripts/make_op_fixtures.py` writes, and arrays made from them.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use ferrofuse::{Array, DType};
use ferrofuse_ir::{Kind, Scalar};

/// The elements of an array, on the host.
#[derive(Clone)]
pub struct Values {
    pub kind: Kind,
    pub shape: Vec<usize>,
    pub elements: Vec<f64>,
}

type Section = HashMap<&'static str, Values>;

/// The variants of an input, or of the result of an expression.
pub fn section(title: &str) -> &'static Section {
    static SECTIONS: LazyLock<HashMap<&str, Section>> = LazyLock::new(|| {
        let sections = include_str!("expected.txt")[2..].split("\n= ").map(str::lines);
        sections.map(|mut lines| (lines.next().unwrap(), lines.map(parse).collect())).collect()
    });
    SECTIONS.get(title).unwrap_or_else(|| panic!("{title} is new: run scripts/make_op_fixtures.py"))
}

fn parse(line: &str) -> (&str, Values) {
    let words: Vec<&str> = line.split(' ').collect();
    let kind = match words[1] {
        "b" => Kind::Bool,
        "i" => Kind::Signed,
        _ => Kind::Float,
    };
    let shape = words[2].split(['[', ',', ']']).filter_map(|size| size.parse().ok()).collect();
    (words[0], Values { kind, shape, elements: words[3..].iter().map(|word| word.parse().unwrap()).collect() })
}

impl Values {
    /// The directions and weights of the derivatives, which the script computes too.
    pub fn wave(shape: &[usize], phase: usize) -> Values {
        let elements = (0..shape.iter().product()).map(|index: usize| ((3 * index + phase) as f64).cos()).collect();
        Values { kind: Kind::Float, shape: shape.to_vec(), elements }
    }

    /// Reads an array without converting it on its device.
    pub fn read(array: &Array) -> Values {
        let (dtype, bytes) = (array.dtype(), array.to_bytes().unwrap());
        let bits = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let elements = bytes.chunks(dtype.size()).map(|bytes| Scalar::from_bits(dtype, bits(bytes)).to_f64());
        Values { kind: Kind::of(dtype), shape: array.shape().to_vec(), elements: elements.collect() }
    }

    /// The elements as a type holds them: floats round and integers wrap.
    pub fn scalars(&self, dtype: DType) -> impl Iterator<Item = Scalar> {
        self.elements.iter().map(move |&value| match dtype.is_float() {
            true => Scalar::from_f64(dtype, value),
            false => Scalar::from_i128(dtype, value as i128),
        })
    }

    /// A row-major array of the elements.
    pub fn array(&self, dtype: DType) -> Array {
        let bytes = self.scalars(dtype).flat_map(|scalar| scalar.bits().to_le_bytes().into_iter().take(dtype.size()));
        Array::from_host(Arc::new(bytes.collect::<Vec<u8>>()), &self.shape, dtype)
    }

    /// The elements as a view whose axes lie in reverse order in memory, and run backwards with gaps.
    pub fn strided_array(&self, dtype: DType) -> Array {
        let mut elements = vec![99.0; 2 * self.elements.len()];
        for (index, &value) in self.elements.iter().enumerate() {
            let (mut rest, mut place) = (index, 0);
            for &size in self.shape.iter().rev() {
                (rest, place) = (rest / size, place * size + rest % size);
            }
            elements[2 * (self.elements.len() - place) - 1] = value;
        }
        let memory = Values { shape: vec![elements.len()], elements, ..*self }.array(dtype);
        memory.slice(ferrofuse::s![..;-2]).reshape(self.shape.iter().rev().copied().collect::<Vec<_>>()).t()
    }

    /// The same shape with the elements in reverse order.
    pub fn reversed(&self) -> Values {
        Values { elements: self.elements.iter().rev().copied().collect(), ..self.clone() }
    }

    /// These and `other` along a new first axis.
    pub fn stacked(&self, other: &Values) -> Values {
        let (shape, elements) = ([&[2], &self.shape[..]].concat(), [&self.elements[..], &other.elements].concat());
        Values { kind: self.kind, shape, elements }
    }
}
