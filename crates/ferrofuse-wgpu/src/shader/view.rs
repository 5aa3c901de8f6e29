//! How a shader sees a range of a parameter: its bindings, and the functions that load and store its elements.
//!
//! A view named `x` may offer `load_x(at)`, `store_x(at, value)` and `load8_x(at, valid)`. The last gives eight floats,
//! with zeros after the first `valid`. Positions count elements from the start of the view's first binding.

use ferrofuse_ir::{Binding, DType, ParamId};
use wgpu::Features;

use super::fill;
use super::scalar::register;
use crate::target::Target;

/// The bytes of the widest load. A binding is a whole number of them.
const VECTOR_BYTES: usize = 16;

/// What a shader does with a view.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Use {
    Load,
    /// Loads eight floats at a time; `aligned` if each position and each `valid` is a multiple of eight.
    Load8 {
        aligned: bool,
    },
    /// Loads four words at a time, as `fetch_x(index)`.
    LoadVectors,
    Store,
    /// Stores where two threads may write one element.
    RacingStore,
}

/// A range of a parameter.
pub(super) struct View {
    pub name: String,
    pub param: ParamId,
    pub dtype: DType,
    /// The lowest and the highest element in use.
    pub span: (i64, i64),
    pub uses: Vec<Use>,
}

/// The array type that a view is declared as.
#[derive(Clone, Copy, PartialEq)]
enum Storage {
    /// One unsigned integer for each element.
    Elements,
    /// Words that are only read.
    Words,
    /// Groups of four words that are only read.
    Vectors,
    /// Words that hold several elements, which different threads write.
    Atomics,
}

impl View {
    /// The element that position 0 stands for.
    pub fn origin(&self) -> i64 {
        self.span.0 - self.span.0 % (Binding::ALIGNMENT / self.dtype.size()) as i64
    }

    /// The elements from the origin on.
    pub fn len(&self) -> usize {
        (self.span.1 + 1 - self.origin()) as usize
    }

    /// The bytes of the parameter that each binding covers, as an offset and a size.
    pub fn segments(&self, target: &Target) -> impl ExactSizeIterator<Item = (usize, usize)> + use<> {
        let (start, most) = (self.origin() as usize * self.dtype.size(), target.binding_bytes);
        let bytes = (self.len() * self.dtype.size()).next_multiple_of(VECTOR_BYTES);
        (0..bytes).step_by(most).map(move |offset| (start + offset, (bytes - offset).min(most)))
    }

    /// The declarations of the bindings, numbered from `first`, and of the functions.
    pub fn declare(&self, first: usize, target: &Target) -> String {
        let (name, storage) = (&self.name, self.storage(target));
        let (item, _) = self.item(storage);
        let binding = |segment| {
            let number = first + segment;
            format!("@group(0) @binding({number}) var<storage, read_write> {name}_{segment}: array<{item}>;\n")
        };
        let mut code: String = (0..self.segments(target).len()).map(binding).collect();
        let wide = self.uses.iter().any(|used| matches!(used, Use::Load8 { .. }));
        if self.uses.contains(&Use::Load) || self.uses.contains(&Use::LoadVectors) || wide {
            code += &self.fetcher(storage, target);
        }
        if self.uses.contains(&Use::Load) || (wide && storage != Storage::Vectors) {
            code += &self.loader(storage);
        }
        if wide {
            code += &self.wide_loader(storage);
        }
        if self.is_written() {
            code += &self.storer(storage, target);
        }
        code
    }

    fn is_written(&self) -> bool {
        self.uses.contains(&Use::Store) || self.uses.contains(&Use::RacingStore)
    }

    fn storage(&self, target: &Target) -> Storage {
        let aligned = |aligned| self.uses.contains(&Use::Load8 { aligned });
        match (self.dtype.size(), self.is_written()) {
            (_, false) if self.uses.contains(&Use::LoadVectors) => Storage::Vectors,
            (_, false) if aligned(true) && !aligned(false) => Storage::Vectors,
            (4.., _) => Storage::Elements,
            (_, false) => Storage::Words,
            (2, true) if target.features.contains(Features::SHADER_I16) => Storage::Elements,
            (_, true) => Storage::Atomics,
        }
    }

    /// The type and the bytes of an item of the array.
    fn item(&self, storage: Storage) -> (&'static str, usize) {
        match (storage, self.dtype.size()) {
            (Storage::Vectors, _) => ("vec4<u32>", VECTOR_BYTES),
            (Storage::Atomics, _) => ("atomic<u32>", 4),
            (Storage::Elements, 8) => ("u64", 8),
            (Storage::Elements, 2) => ("u16", 2),
            _ => ("u32", 4),
        }
    }

    /// Statements that act on item number `index`, in whichever binding holds it.
    fn with_item(&self, storage: Storage, target: &Target, act: impl Fn(&str) -> String) -> String {
        let (name, last) = (&self.name, self.segments(target).len() - 1);
        if last == 0 {
            return act(&format!("{name}_0[index]"));
        }
        let items = target.binding_bytes / self.item(storage).1;
        let case = |segment| {
            let label = if segment == last { "default".into() } else { format!("case {segment}u") };
            format!("{label}: {{ {} }}\n", act(&format!("{name}_{segment}[index % {items}u]")))
        };
        format!("switch index / {items}u {{\n{}}}", (0..=last).map(case).collect::<String>())
    }

    fn fetcher(&self, storage: Storage, target: &Target) -> String {
        let atomic = storage == Storage::Atomics;
        let fetch =
            |item: &str| if atomic { format!("return atomicLoad(&{item});") } else { format!("return {item};") };
        let item = if atomic { "u32" } else { self.item(storage).0 };
        format!("fn fetch_{}(index: u32) -> {item} {{ {} }}\n", self.name, self.with_item(storage, target, fetch))
    }

    fn loader(&self, storage: Storage) -> String {
        let (name, dtype, size) = (&self.name, self.dtype, self.dtype.size());
        let word = match storage {
            Storage::Elements if size == 2 => format!("u32(fetch_{name}(at))"),
            Storage::Elements => format!("fetch_{name}(at)"),
            Storage::Vectors => format!("fetch_{name}(at / {}u)[at / {}u % 4u]", VECTOR_BYTES / size, 4 / size),
            Storage::Words | Storage::Atomics => format!("fetch_{name}(at / {}u)", 4 / size),
        };
        let is_packed = storage != Storage::Elements && size < 4;
        let bits = if is_packed { format!("({word} >> ({})) & {}", self.shift(), self.mask()) } else { word };
        format!("fn load_{name}(at: u32) -> {} {{ return decode_{dtype}({bits}); }}\n", register(dtype))
    }

    fn wide_loader(&self, storage: Storage) -> String {
        let template = match (storage, self.dtype) {
            (Storage::Vectors, DType::F32) => include_str!("access/load8_f32.wgsl"),
            (Storage::Vectors, DType::I8) => include_str!("access/load8_i8.wgsl"),
            (Storage::Vectors, _) => include_str!("access/load8_half.wgsl"),
            _ => include_str!("access/load8_unaligned.wgsl"),
        };
        fill(template, &[("name", &self.name), ("dtype", self.dtype.name())])
    }

    fn storer(&self, storage: Storage, target: &Target) -> String {
        let (name, dtype) = (&self.name, self.dtype);
        let statements = if storage == Storage::Atomics {
            let racing = self.uses.contains(&Use::RacingStore);
            let update = if racing { include_str!("access/exchange.wgsl") } else { include_str!("access/merge.wgsl") };
            let (each, shift, mask) = (4 / dtype.size(), self.shift(), self.mask());
            let place = format!("let index = at / {each}u;\nlet shift = {shift};\nlet others = ~({mask} << shift);\n");
            place + &self.with_item(storage, target, |word| fill(update, &[("word", word)]))
        } else {
            let store = |item: &str| format!("{item} = {}(bits);", self.item(storage).0);
            format!("let index = at;\n{}", self.with_item(storage, target, store))
        };
        let header = format!("fn store_{name}(at: u32, value: {})", register(dtype));
        format!("{header} {{\nlet bits = encode_{dtype}(value);\n{statements}\n}}\n")
    }

    /// Where the element `at` starts in its word.
    fn shift(&self) -> String {
        format!("at % {}u * {}u", 4 / self.dtype.size(), 8 * self.dtype.size())
    }

    fn mask(&self) -> &'static str {
        if self.dtype.size() == 1 { "0xffu" } else { "0xffffu" }
    }
}
