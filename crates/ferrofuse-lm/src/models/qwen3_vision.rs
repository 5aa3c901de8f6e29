//! The vision tower of Qwen3.5 and its successors: a ViT over an image of any size, whose patches merge in squares.

use ferrofuse::fast::{AttentionOptions, RopeOptions, rope, scaled_dot_product_attention};
use ferrofuse::{Array, DType, shape, stack};
use ferrofuse_nn::{Embedding, LayerNorm, Linear, Module};
use serde_json::json;

use crate::architecture::{Tower, TowerLayout};
use crate::blocks::{Activation, join_heads, split_heads};
use crate::checkpoint::{Config, MAX_HEAD_SIZE, MAX_LAYERS};
use crate::gguf::GgufFile;
use crate::tensors::Tensors;
use crate::{Error, Result};

const EPS: f32 = 1e-6;
const DEFAULT_BASE: f32 = 10_000.0;
const MAX_PATCH_SIZE: usize = 256;
const MAX_MERGED: usize = 16;
const FILTERS: &str = "patch_embed.proj.weight";

const DEFAULTS: &[(&str, usize)] = &[
    ("depth", 27),
    ("hidden_size", 1152),
    ("intermediate_size", 4304),
    ("num_heads", 16),
    ("patch_size", 16),
    ("temporal_patch_size", 2),
    ("spatial_merge_size", 2),
    ("num_position_embeddings", 2304),
];

/// Parts of names in an `mmproj` file, and in the tower.
const MMPROJ_NAMES: &[(&str, &str)] = &[
    ("v.blk.", "blocks."),
    (".ln1.", ".norm1."),
    (".ln2.", ".norm2."),
    (".attn_qkv.", ".attn.qkv."),
    (".attn_out.", ".attn.proj."),
    (".ffn_up.", ".mlp.linear_fc1."),
    (".ffn_down.", ".mlp.linear_fc2."),
    ("v.patch_embd.", "patch_embed.proj."),
    ("v.position_embd.", "pos_embed."),
    ("v.post_ln.", "merger.norm."),
    ("mm.0.", "merger.linear_fc1."),
    ("mm.2.", "merger.linear_fc2."),
];

pub(super) const TOWER: TowerLayout = TowerLayout {
    build,
    preprocessor,
    placeholder: "<|image_pad|>",
    modules: &["visual", "vision_tower"],
    sanitize,
    projector_type: "qwen3vl_merger",
    mmproj_config,
    restore,
};

#[derive(Clone, Module)]
struct VisionTransformer {
    /// `[width, 3, frames, patch, patch]`. A still image is every frame.
    #[module(name = "patch_embed.proj.weight")]
    filters: Array,
    #[module(name = "patch_embed.proj.bias")]
    bias: Array,
    /// A square grid, which is stretched over the patches.
    pos_embed: Embedding,
    blocks: Vec<Block>,
    #[module(name = "merger.norm")]
    norm: LayerNorm,
    merger: Mlp,
    #[module(setting)]
    grid_side: usize,
    /// The side of the square of patches that becomes one token.
    #[module(setting)]
    merged: usize,
}

#[derive(Clone, Module)]
struct Block {
    norm1: LayerNorm,
    #[module(name = "attn.qkv")]
    qkv: Linear,
    #[module(name = "attn.proj")]
    proj: Linear,
    norm2: LayerNorm,
    mlp: Mlp,
    /// Half of a head's pairs turn with the row, and half with the column.
    #[module(setting)]
    rotation: RopeOptions,
}

#[derive(Clone, Module)]
struct Mlp {
    linear_fc1: Linear,
    linear_fc2: Linear,
    #[module(setting)]
    activation: Activation,
}

fn build(config: &Config, text_width: usize, dtype: DType) -> Result<Box<dyn Tower>> {
    let config = &config.with_defaults(DEFAULTS);
    let (width, outputs) = (config.size("hidden_size")?, config.optional_size("out_hidden_size")?);
    let head_size = width / config.divisor("num_heads", "hidden_size")?;
    if !head_size.is_multiple_of(4) || head_size > MAX_HEAD_SIZE {
        return Err(Error::config("num_heads", format!("gives heads of {head_size}, which cannot be rotated")));
    }
    let (base, pairs) = (config.rotation()?.positive("rope_theta")?.unwrap_or(DEFAULT_BASE), head_size / 4);
    let frequencies = RopeOptions::new(2 * pairs, base).frequencies(1)?;
    let mlp = |inputs, hidden, outputs, activation| Mlp {
        linear_fc1: Linear::zeros(inputs, hidden, true, dtype),
        linear_fc2: Linear::zeros(hidden, outputs, true, dtype),
        activation,
    };
    let activation = Activation::read(config, "hidden_act")?.unwrap_or(Activation::GeluTanh);
    let norm = LayerNorm::new(width, EPS, dtype);
    let block = Block {
        norm1: norm.clone(),
        qkv: Linear::zeros(width, 3 * width, true, dtype),
        proj: Linear::zeros(width, width, true, dtype),
        norm2: norm.clone(),
        mlp: mlp(width, config.size("intermediate_size")?, width, activation),
        rotation: RopeOptions::with_frequencies(frequencies.repeat(2)).sections([0, pairs, pairs]),
    };
    let (patch, frames) = (config.size_up_to("patch_size", MAX_PATCH_SIZE)?, config.size("temporal_patch_size")?);
    let (merged, positions) =
        (config.size_up_to("spatial_merge_size", MAX_MERGED)?, config.size("num_position_embeddings")?);
    let joined = width * merged * merged;
    Ok(Box::new(VisionTransformer {
        filters: Array::zeros(&[width, 3, frames, patch, patch], dtype),
        bias: Array::zeros(&[width], dtype),
        pos_embed: Embedding::zeros(positions, width, dtype),
        blocks: vec![block; config.size_up_to("depth", MAX_LAYERS)?],
        norm,
        merger: mlp(joined, joined, outputs.unwrap_or(text_width), Activation::Gelu),
        grid_side: positions.isqrt(),
        merged,
    }))
}

impl Tower for VisionTransformer {
    fn token_side(&self) -> usize {
        self.filters.dim(-1) * self.merged
    }

    fn width(&self) -> usize {
        self.merger.linear_fc2.shape()[0]
    }

    fn forward(&self, pixels: &Array) -> Array {
        let (width, frames, patch) = (self.filters.dim(0), self.filters.dim(2), self.filters.dim(-1));
        let (rows, columns) = (pixels.dim(0) / patch, pixels.dim(1) / patch);
        let patches = pixels.astype(self.filters.dtype()).reshape(shape![rows, patch, columns, patch, 3]);
        let patches =
            self.in_merging_order(&patches.transpose([0, 2, 4, 1, 3])).reshape(shape![-1, 3, 1, patch * patch]);
        let patches = patches.broadcast_to(&[rows * columns, 3, frames, patch * patch]).flatten_axes(1, 3);
        let embedded = patches.matmul(&self.filters.reshape(shape![width, -1]).t()) + &self.bias;
        let learned = self.in_merging_order(&self.learned_positions(rows, columns)).astype(embedded.dtype());

        let cells = self.in_merging_order(&Array::arange(rows * columns).reshape(shape![rows, columns])).t();
        let positions = stack(&[cells.zeros_like(), cells.floor_divide(columns), &cells % columns], 0);
        let x = self.blocks.iter().fold((embedded + learned).expand_dims(0), |x, block| block.forward(&x, &positions));
        self.merger.forward(&self.norm.forward(&x).reshape(shape![-1, width * self.merged * self.merged]))
    }
}

impl VisionTransformer {
    /// From `[rows, columns, ..]` to `[patches, values]`, where the patches of each token follow each other.
    fn in_merging_order(&self, grid: &Array) -> Array {
        let (rows, columns, side) = (grid.dim(0), grid.dim(1), self.merged);
        let squares = grid.reshape(shape![rows / side, side, columns / side, side, -1]).swapaxes(1, 2);
        squares.reshape(shape![rows * columns, -1])
    }

    /// `F32 [rows, columns, width]`: the learned grid, interpolated bilinearly with its corners on theirs.
    fn learned_positions(&self, rows: usize, columns: usize) -> Array {
        let side = self.grid_side;
        let range = |count: usize| Array::arange(count).astype(DType::F32);
        let weights = |count: usize| {
            let sources = range(count) * (side - 1) as f32 / (count - 1).max(1) as f32;
            (1.0 - (sources.expand_dims(1) - range(side)).abs()).maximum(0.0)
        };
        let grid = self.pos_embed.forward(&Array::arange(side * side)).astype(DType::F32);
        let by_row = weights(rows).matmul(&grid.reshape(shape![side, -1])).reshape(shape![rows, side, -1]);
        weights(columns).matmul(&by_row)
    }
}

impl Block {
    /// `positions` is `[3, 1, patches]`.
    fn forward(&self, x: &Array, positions: &Array) -> Array {
        let projected = self.qkv.forward(&self.norm1.forward(x));
        let [q, k, v] = projected.split(2).map(|part| split_heads(&part, self.rotation.dims()));
        let [q, k] = [q, k].map(|part| rope(&part, positions, &self.rotation));
        let x = x + self.proj.forward(&join_heads(&scaled_dot_product_attention(&q, &k, &v, &AttentionOptions::new())));
        &x + self.mlp.forward(&self.norm2.forward(&x))
    }
}

impl Mlp {
    fn forward(&self, x: &Array) -> Array {
        self.linear_fc2.forward(&self.activation.apply(&self.linear_fc1.forward(x)))
    }
}

/// That of the published models.
fn preprocessor(config: &Config) -> Result<Config> {
    let (config, mut preprocessor) = (config.with_defaults(DEFAULTS), Config::default());
    preprocessor.set("image_processor_type", "Qwen2VLImageProcessor");
    preprocessor.set("size", json!({"shortest_edge": 256 * 256, "longest_edge": 4096 * 4096}));
    preprocessor.set("image_mean", [0.5; 3]);
    preprocessor.set("image_std", [0.5; 3]);
    preprocessor.set("merge_size", config.size("spatial_merge_size")?);
    preprocessor.inherit(&config, &["patch_size", "temporal_patch_size"]);
    Ok(preprocessor)
}

/// MLX stores the filters with their channels last.
fn sanitize(tensors: &mut Tensors) {
    if tensors.get(FILTERS).is_some_and(|filters| matches!(filters.shape()[..], [_, frames, _, _, 3] if frames != 3)) {
        tensors.update(|name| name == FILTERS, |filters| filters.dense().moveaxis(4, 1));
    }
}

fn mmproj_config(file: &GgufFile) -> Result<Config> {
    let mut config = file.fields(&[
        ("vision.block_count", "depth"),
        ("vision.embedding_length", "hidden_size"),
        ("vision.feed_forward_length", "intermediate_size"),
        ("vision.attention.head_count", "num_heads"),
        ("vision.patch_size", "patch_size"),
        ("vision.spatial_merge_size", "spatial_merge_size"),
        ("vision.projection_dim", "out_hidden_size"),
    ])?;
    config.set("num_position_embeddings", file.rows("v.position_embd.weight")?);
    Ok(config)
}

/// The file has the filters of each of the two frames apart.
fn restore(tensors: &mut Tensors) -> Result<()> {
    tensors.rename(|name| MMPROJ_NAMES.iter().fold(name.to_owned(), |name, (stored, own)| name.replace(stored, own)));
    let names = [FILTERS.to_owned(), format!("{FILTERS}.1")];
    let frame = |name: &String| Ok(tensors.get(name).ok_or_else(|| Error::tensor(name, "is missing"))?.dense());
    let filters = stack(&names.iter().map(frame).collect::<Result<Vec<_>>>()?, 2);
    tensors.remove(|name| name == names[1]);
    tensors.insert(FILTERS.to_owned(), filters);
    Ok(())
}
