//! The WGSL functions that kernels share, and a linker that adds to a shader just those that it names.

use std::sync::LazyLock;

use rustc_hash::{FxHashMap, FxHashSet};

const INTEGERS: &[[&str; 2]] = &[["i32", "u32"], ["u32", "u32"], ["i64", "u64"], ["u64", "u64"]];
const FLOATS: &[[&str; 2]] = &[["f32", "u32"], ["f64", "u64"]];

/// Each file, with the values of `$T` and `$U` that it is written for.
const FILES: [(&str, &[[&str; 2]]); 5] = [
    (include_str!("library/common.wgsl"), &[["", ""]]),
    (include_str!("library/packed.wgsl"), &[["", ""]]),
    (include_str!("library/integer.wgsl"), INTEGERS),
    (include_str!("library/float.wgsl"), FLOATS),
    (include_str!("library/transcendental.wgsl"), FLOATS),
];

/// The extensions that a shader must enable, by a name that shows the need.
const EXTENSIONS: [(&str, &str); 4] =
    [("f16", "f16"), ("u16", "wgpu_int16"), ("f64", "wgpu_f64"), ("coopMultiplyAdd", "wgpu_cooperative_matrix")];

/// The text of each declaration, by its name.
static DECLARATIONS: LazyLock<FxHashMap<String, String>> = LazyLock::new(|| {
    let mut declarations = FxHashMap::default();
    for (file, types) in FILES {
        for [own, unsigned] in types {
            collect(&file.replace("$T", own).replace("$U", unsigned), &mut declarations);
        }
    }
    declarations
});

/// A whole module: the code, the extensions that it needs, and the declarations that it reaches.
pub(crate) fn link(code: &str) -> String {
    let (mut seen, mut texts) = (FxHashSet::default(), vec![code]);
    let mut next = 0;
    while let Some(&text) = texts.get(next) {
        let new_names = names(text).filter(|&name| seen.insert(name));
        texts.extend(new_names.filter_map(|name| DECLARATIONS.get(name)).map(String::as_str));
        next += 1;
    }
    let needed = EXTENSIONS.iter().filter(|(marker, _)| seen.contains(marker));
    needed.map(|(_, extension)| format!("enable {extension};\n")).collect::<String>() + &texts.concat()
}

/// Splits a file into declarations. Each starts with a keyword at the left margin.
fn collect(file: &str, declarations: &mut FxHashMap<String, String>) {
    let mut name = "";
    for line in file.lines().filter(|line| !line.is_empty() && !line.starts_with("//")) {
        if line.starts_with(char::is_alphabetic) {
            name = names(line).nth(1).unwrap_or_default();
        }
        declarations.entry(name.to_owned()).or_default().extend([line, "\n"]);
    }
}

/// The words of some code, outside its comments.
fn names(code: &str) -> impl Iterator<Item = &str> {
    let lines = code.lines().map(|line| line.split_once("//").map_or(line, |(before, _)| before));
    lines.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_')).filter(|word| !word.is_empty())
}
