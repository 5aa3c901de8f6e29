//! The loops that multiply one tile of a matrix product: by cooperative matrices, or by multiply-adds.
//!
//! Each is `multiply(tile, thread)`. Its caller declares `Tile`, `lhs_run`, `rhs_run`, `put` and `args.depth`.

use ferrofuse_ir::DType;

use super::CHUNK_TERMS;
use crate::plan::Grid;
use crate::shader::{Shader, fill, narrowed};
use crate::target::{THREADS, Target};

/// The tiles that are enough to fill a large GPU.
const MANY_TILES: usize = 128;

/// One of the loops, with its sizes.
pub(super) struct TileLoop {
    /// The rows, and the columns, of a tile.
    pub side: usize,
    /// The steps of the depth that are in workgroup memory together.
    pub tile_k: usize,
    /// The code of the loop.
    pub kernel: String,
    /// Whether the depth is the contiguous axis, of the left and of the right operand.
    k_major: [bool; 2],
}

impl TileLoop {
    /// The loop for operands of `operand_dtype`, in a product that would have `large_tiles` with a side of 128.
    pub fn new(
        target: &Target,
        operand_dtype: DType,
        k_major: [bool; 2],
        shorter_side: usize,
        large_tiles: usize,
    ) -> TileLoop {
        let (side, tile_k, kernel) = match matrix_edge(target, operand_dtype) {
            Some(edge) => (8 * edge, 32, with_matrices(edge, k_major)),
            None if shorter_side >= 128 && large_tiles >= MANY_TILES => {
                (128, 16, include_str!("tiles_fma.wgsl").into())
            }
            None => (64, 32, include_str!("tiles_fma.wgsl").into()),
        };
        TileLoop { side, tile_k, kernel, k_major }
    }

    /// Declares the sizes, `run_start`, and `rounded(x)` for results of this type.
    pub fn declare(&self, shader: &mut Shader, dtype: DType, depth: usize) {
        // A result of a half type hides the rounding of a longer chunk.
        let chunk = if dtype == DType::F32 { CHUNK_TERMS } else { 16 * CHUNK_TERMS };
        shader.constants(&[("TILE", self.side), ("TILE_K", self.tile_k), ("CHUNK", chunk)]);
        shader.flag("IN_CHUNKS", depth > chunk);
        shader.flag("LHS_K_MAJOR", self.k_major[0]);
        shader.flag("RHS_K_MAJOR", self.k_major[1]);
        shader.function("rounded(x: f32) -> f32", &narrowed(dtype, "x"));
        shader.declare(include_str!("tiles.wgsl"));
    }

    /// A workgroup for each of `count` tiles.
    pub fn grid(&self, count: usize, depth: usize) -> Grid {
        Grid { groups: count, threads: THREADS, work: self.side * self.side * depth / THREADS, trips: 2 * depth }
    }
}

/// The edge of the cooperative matrices that hold this type exactly, if the target has any.
fn matrix_edge(target: &Target, dtype: DType) -> Option<usize> {
    target.matrix_side.filter(|&edge| (edge == 8 || dtype == DType::F16) && target.shared_bytes >= 32 << 10)
}

/// The kernel for cooperative matrices. WGSL has no arrays of them, so the eight sums are unrolled.
fn with_matrices(edge: usize, k_major: [bool; 2]) -> String {
    let each = |statement: &str| -> String {
        let one = |index: usize| fill(statement, &[("i", &(index / 4).to_string()), ("j", &(index % 4).to_string())]);
        (0..8).map(one).collect()
    };
    let store = "coopStoreT(sums$i$j, &staging[thread / 32u * EDGE * EDGE], EDGE);\n\
                 put_matrix(tile, row + $iu * EDGE, column + $ju * EDGE, $iu * 4u + $ju, thread);\n";
    let element = if edge == 8 { "f32" } else { "f16" };
    // Stores of single halves cause bank conflicts. Only Vulkan has such matrices, and it loads them from vectors too.
    let (cell, length, part) = match (edge, k_major) {
        (16, [true, true]) => ("vec4<f16>", 4, "run[offset]"),
        _ => (element, 1, "run[offset / 4u][offset % 4u]"),
    };
    let kernel = fill(
        include_str!("tiles_cooperative.wgsl"),
        &[
            ("shape", &format!("{edge}x{edge}")),
            ("element", element),
            ("cell", cell),
            ("part", part),
            ("declare", &each("var sums$i$j = coopLoadT<Sums>(&staging[0], EDGE);\n")),
            ("multiply", &each("sums$i$j = coopMultiplyAdd(left$i, right$j, sums$i$j);\n")),
            ("store", &each(store)),
        ],
    );
    format!("const CELL = {length}u;\n{kernel}")
}
