//! The vision tower of Qwen3.5 and its successors: a ViT over an image of any size, and a merger that makes one token
//! of each square of patches.

use ferrofuse::fast::{AttentionOptions, RopeOptions, rope, scaled_dot_product_attention};
use ferrofuse::{Array, DType, shape, stack};
use ferrofuse_nn::{Embedding, LayerNorm, Linear, Module, Weight};
use serde_json::json;

use crate::architecture::{VisionLayout, VisionTower};
use crate::blocks::{Activation, merge_heads, split_heads};
use crate::checkpoint::{Config, MAX_HEAD_DIM, MAX_LAYERS};
use crate::gguf::GgufFile;
use crate::tensors::Tensors;
use crate::{Error, Result};

const EPS: f32 = 1e-6;
const DEFAULT_BASE: f32 = 10_000.0;
const MAX_PATCH_SIZE: usize = 256;
const MAX_MERGE_SIZE: usize = 16;
const PATCH_WEIGHT: &str = "patch_embed.proj.weight";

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

pub(super) const TOWER: VisionLayout = VisionLayout {
    build,
    preprocessor,
    image_token: "<|image_pad|>",
    modules: &["visual", "vision_tower"],
    sanitize,
    projector_type: "qwen3vl_merger",
    mmproj_config,
    sanitize_mmproj,
};

#[derive(Clone, Module)]
struct VisionTransformer {
    /// `[hidden_size, 3, frames, patch, patch]`. A still image is every frame.
    #[module(name = "patch_embed.proj.weight")]
    patch_weight: Array,
    #[module(name = "patch_embed.proj.bias")]
    bias: Array,
    /// A square grid of position embeddings, which is interpolated to the image's patches.
    pos_embed: Embedding,
    blocks: Vec<VisionBlock>,
    #[module(name = "merger.norm")]
    norm: LayerNorm,
    merger: Mlp,
    #[module(setting)]
    grid_side: usize,
    /// The side of the square of patches that becomes one token.
    #[module(setting)]
    merge_size: usize,
}

#[derive(Clone, Module)]
struct VisionBlock {
    norm1: LayerNorm,
    #[module(name = "attn.qkv")]
    qkv: Linear,
    #[module(name = "attn.proj")]
    proj: Linear,
    norm2: LayerNorm,
    mlp: Mlp,
    /// 2D RoPE: half of a head's pairs are rotated by the row, and half by the column.
    #[module(setting)]
    rope_options: RopeOptions,
}

#[derive(Clone, Module)]
struct Mlp {
    linear_fc1: Linear,
    linear_fc2: Linear,
    #[module(setting)]
    activation: Activation,
}

fn build(config: &Config, text_hidden_size: usize, dtype: DType) -> Result<Box<dyn VisionTower>> {
    let config = &config.with_defaults(DEFAULTS);
    let (hidden_size, outputs) = (config.size("hidden_size")?, config.optional_size("out_hidden_size")?);
    let head_dim = hidden_size / config.divisor("num_heads", "hidden_size")?;
    if !head_dim.is_multiple_of(4) || head_dim > MAX_HEAD_DIM {
        return Err(Error::config("num_heads", format!("gives heads of {head_dim}, which cannot be rotated")));
    }
    let (base, pairs) = (config.rope_parameters()?.positive("rope_theta")?.unwrap_or(DEFAULT_BASE), head_dim / 4);
    let frequencies = RopeOptions::new(2 * pairs, base).frequencies(1)?;
    let mlp = |inputs, intermediate_size, outputs, activation| Mlp {
        linear_fc1: Linear::zeros(inputs, intermediate_size, true, dtype),
        linear_fc2: Linear::zeros(intermediate_size, outputs, true, dtype),
        activation,
    };
    let activation = Activation::from_config(config, "hidden_act")?.unwrap_or(Activation::GeluTanh);
    let norm = LayerNorm::new(hidden_size, EPS, dtype);
    let block = VisionBlock {
        norm1: norm.clone(),
        qkv: Linear::zeros(hidden_size, 3 * hidden_size, true, dtype),
        proj: Linear::zeros(hidden_size, hidden_size, true, dtype),
        norm2: norm.clone(),
        mlp: mlp(hidden_size, config.size("intermediate_size")?, hidden_size, activation),
        rope_options: RopeOptions::with_frequencies(frequencies.repeat(2)).sections([0, pairs, pairs]),
    };
    let (patch, frames) = (config.size_up_to("patch_size", MAX_PATCH_SIZE)?, config.size("temporal_patch_size")?);
    let (merge_size, positions) =
        (config.size_up_to("spatial_merge_size", MAX_MERGE_SIZE)?, config.size("num_position_embeddings")?);
    let merger_inputs = hidden_size * merge_size * merge_size;
    Ok(Box::new(VisionTransformer {
        patch_weight: Array::zeros(&[hidden_size, 3, frames, patch, patch], dtype),
        bias: Array::zeros(&[hidden_size], dtype),
        pos_embed: Embedding::zeros(positions, hidden_size, dtype),
        blocks: vec![block; config.size_up_to("depth", MAX_LAYERS)?],
        norm,
        merger: mlp(merger_inputs, merger_inputs, outputs.unwrap_or(text_hidden_size), Activation::Gelu),
        grid_side: positions.isqrt(),
        merge_size,
    }))
}

impl VisionTower for VisionTransformer {
    fn merged_patch_size(&self) -> usize {
        self.patch_weight.dim(-1) * self.merge_size
    }

    fn out_hidden_size(&self) -> usize {
        self.merger.linear_fc2.shape()[0]
    }

    fn forward(&self, pixels: &Array) -> Array {
        let (hidden_size, frames, patch) =
            (self.patch_weight.dim(0), self.patch_weight.dim(2), self.patch_weight.dim(-1));
        let (rows, columns) = (pixels.dim(0) / patch, pixels.dim(1) / patch);
        let patches = pixels.astype(self.patch_weight.dtype()).reshape(shape![rows, patch, columns, patch, 3]);
        let patches =
            self.in_merging_order(&patches.transpose([0, 2, 4, 1, 3])).reshape(shape![-1, 3, 1, patch * patch]);
        let patches = patches.broadcast_to(&[rows * columns, 3, frames, patch * patch]).flatten_axes(1, 3);
        let embedded = patches.matmul(&self.patch_weight.reshape(shape![hidden_size, -1]).t()) + &self.bias;
        let learned = self.in_merging_order(&self.learned_positions(rows, columns)).astype(embedded.dtype());

        let cells = self.in_merging_order(&Array::arange(rows * columns).reshape(shape![rows, columns])).t();
        let positions = stack(&[cells.zeros_like(), cells.floor_divide(columns), &cells % columns], 0);
        let mut x = (embedded + learned).expand_dims(0);
        for block in &self.blocks {
            x = block.forward(&x, &positions);
        }
        self.merger.forward(&self.norm.forward(&x).reshape(shape![-1, hidden_size * self.merge_size * self.merge_size]))
    }
}

impl VisionTransformer {
    /// From `[rows, columns, ..]` to `[patches, values]`, where the patches of each token follow each other.
    fn in_merging_order(&self, grid: &Array) -> Array {
        let (rows, columns, side) = (grid.dim(0), grid.dim(1), self.merge_size);
        let squares = grid.reshape(shape![rows / side, side, columns / side, side, -1]).swapaxes(1, 2);
        squares.reshape(shape![rows * columns, -1])
    }

    /// `F32 [rows, columns, hidden_size]`: the learned grid, interpolated bilinearly with `align_corners`.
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

impl VisionBlock {
    /// `positions` is `[3, 1, patches]`.
    fn forward(&self, x: &Array, positions: &Array) -> Array {
        let projected = self.qkv.forward(&self.norm1.forward(x));
        let [q, k, v] = projected.split(2).map(|part| split_heads(&part, self.rope_options.dims()));
        let [q, k] = [q, k].map(|part| rope(&part, positions, &self.rope_options));
        let x =
            x + self.proj.forward(&merge_heads(&scaled_dot_product_attention(&q, &k, &v, &AttentionOptions::new())));
        &x + self.mlp.forward(&self.norm2.forward(&x))
    }
}

impl Mlp {
    fn forward(&self, x: &Array) -> Array {
        self.linear_fc2.forward(&self.activation.apply(&self.linear_fc1.forward(x)))
    }
}

/// The preprocessor config of the published models.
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

/// MLX stores the patch embedding's weights with their channels last.
fn sanitize(tensors: &mut Tensors) {
    let is_channels_last = |weight: &Weight| matches!(weight.shape()[..], [_, frames, _, _, 3] if frames != 3);
    if tensors.get(PATCH_WEIGHT).is_some_and(is_channels_last) {
        tensors.update(|name| name == PATCH_WEIGHT, |patch_weight| patch_weight.dense().moveaxis(4, 1));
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

/// The file has a separate patch embedding for each of the two frames.
fn sanitize_mmproj(tensors: &mut Tensors) -> Result<()> {
    for (stored, own) in MMPROJ_NAMES {
        tensors.rename(|name| name.replace(stored, own));
    }
    let names = [PATCH_WEIGHT.to_owned(), format!("{PATCH_WEIGHT}.1")];
    let frame = |name: &String| Ok(tensors.get(name).ok_or_else(|| Error::tensor(name, "is missing"))?.dense());
    let patch_weight = stack(&names.iter().map(frame).collect::<Result<Vec<_>>>()?, 2);
    tensors.remove_if(|name| name == names[1]);
    tensors.insert(PATCH_WEIGHT.to_owned(), patch_weight);
    Ok(())
}
