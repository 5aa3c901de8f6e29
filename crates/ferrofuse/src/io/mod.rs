//! Arrays in NumPy's `.npy` and `.npz` files, in safetensors, and in GGUF.
//!
//! A file is replaced atomically, so a failed write loses nothing. Errors name the file and,
//! where there is one, the array.

mod file;
mod gguf;
mod gguf_header;
mod mapping;
mod npy;
mod npy_header;
mod npz;
mod rows;
mod safetensors;
mod tensor_file;

pub use gguf::{Gguf, gguf_parts, gguf_tensor_ranges, load_gguf, load_gguf_metadata};
pub use gguf_header::GgufValue;
pub use npy::{load_npy, save_npy};
pub use npz::{load_npz, save_npz, save_npz_compressed};
pub use rows::read_rows;
pub use safetensors::{
    load_safetensors, load_safetensors_with_float8, load_safetensors_with_metadata, save_safetensors,
    save_safetensors_with_metadata,
};
