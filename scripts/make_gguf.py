"""Writes a GGUF file of random packed weights at a real model's shape, in seconds, for timing.

The file has no tokenizer. Weights have zero mean and keep activations near unit size, so tokens spread over the experts.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from shapes import Config, shape

ARCHITECTURES = {
    "llama": "llama",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
# How many large tensors have each type in Unsloth's dynamic files of Qwen3.8-27B. For UD-Q2_K_XL only the IQ types are
# counted; its other tensors are Q4_K here.
MIXES = {
    "UD-Q4_K_M": {"Q5_K": 131, "IQ4_XS": 117, "Q4_K": 104, "Q6_K": 30, "Q8_0": 10, "IQ3_S": 4},
    "UD-Q2_K_XL": {"IQ3_XXS": 112, "IQ2_S": 67, "IQ3_S": 57, "IQ2_XXS": 48, "IQ2_XS": 34, "IQ1_S": 21, "Q4_K": 63},
}
# The field that counts the multi-token prediction heads.
HEADS = "mtp_num_hidden_layers"
# The distinct blocks of a tensor. It is a prime, so that rows and experts differ.
POOL = 100_003
rng = np.random.default_rng(0)


def half(value: float) -> Any:
    return np.array([value], np.float16).view(np.uint8)


def blocks(kind: Type, deviation: float) -> Any:
    """Random blocks, one a row, whose numbers have this standard deviation."""
    if kind == Type.BF16:
        numbers = rng.normal(0, deviation, (POOL, 1)).astype(np.float32)
        return (numbers.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    pool = rng.integers(0, 256, (POOL, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if kind in (Type.Q4_K, Type.Q5_K):
        # Every scale is 2, and every minimum the largest code, which centres the numbers.
        pool[:, 4:16] = [2] * 4 + [15 if kind == Type.Q4_K else 0x5F] * 4 + [0xF2] * 4
        factors = [0, 2]
    elif kind == Type.Q6_K:
        pool[:, 192:208] = rng.choice(np.array([-2, 2], np.int8), (POOL, 16)).view(np.uint8)
        factors = [208]
    else:
        if kind == Type.Q8_0:
            pool[:, 2:] = rng.integers(-127, 128, (POOL, 32), np.int8).view(np.uint8)
        factors = [0]
    for at in factors:
        pool[:, at : at + 2] = half(1)
    unit = float(gguf.quants.dequantize(pool[:256], kind).std())
    for at in factors:
        pool[:, at : at + 2] = half(deviation / unit)
    return pool


def mixer_shapes(config: Config, layer: int) -> dict[str, tuple[int, ...]]:
    width, size, is_hybrid = config["hidden_size"], config["head_dim"], "linear_num_key_heads" in config
    if is_hybrid and (layer + 1) % 4 and layer < config["num_hidden_layers"]:
        heads = config["linear_num_value_heads"]
        channels = (2 * config["linear_num_key_heads"] + heads) * 128
        return {
            "attn_qkv.weight": (channels, width),
            "attn_gate.weight": (heads * 128, width),
            "ssm_conv1d.weight": (channels, 4),
            "ssm_norm.weight": (128,),
            "ssm_beta.weight": (heads, width),
            "ssm_alpha.weight": (heads, width),
            "ssm_out.weight": (width, heads * 128),
            "ssm_dt.bias": (heads,),
            "ssm_a": (heads,),
        }
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes: dict[str, tuple[int, ...]] = {
        "attn_q.weight": (queries * (2 if is_hybrid else 1), width),
        "attn_k.weight": (keys, width),
        "attn_v.weight": (keys, width),
        "attn_output.weight": (width, queries),
    }
    if config["model_type"] != "llama":
        shapes |= {"attn_q_norm.weight": (size,), "attn_k_norm.weight": (size,)}
    return shapes


def mlp_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    width = config["hidden_size"]

    def mlp(suffix: str, hidden: int, *stack: int) -> dict[str, tuple[int, ...]]:
        sizes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        return {f"ffn_{name}{suffix}.weight": (*stack, *size) for name, size in sizes.items()}

    if "num_experts" not in config:
        return mlp("", config["intermediate_size"])
    shapes = mlp("_exps", config["moe_intermediate_size"], config["num_experts"])
    shapes["ffn_gate_inp.weight"] = (config["num_experts"], width)
    if "shared_expert_intermediate_size" in config:
        shapes |= mlp("_shexp", config["shared_expert_intermediate_size"])
        shapes["ffn_gate_inp_shexp.weight"] = (width,)
    return shapes


def tensors(config: Config) -> Iterator[tuple[str, tuple[int, ...], bool]]:
    """Each tensor's name and shape, and whether Q4_K_M gives it more bits, much as llama.cpp does."""
    width, table = config["hidden_size"], (config["vocab_size"], config["hidden_size"])
    yield "token_embd.weight", table, config["tie_word_embeddings"]
    yield "output_norm.weight", (width,), False
    if not config["tie_word_embeddings"]:
        yield "output.weight", table, True
    second_norm = "post_attention_norm" if "linear_num_key_heads" in config else "ffn_norm"
    layers = config["num_hidden_layers"]
    if config.get(HEADS):
        yield f"blk.{layers}.nextn.eh_proj.weight", (width, 2 * width), False
        for norm in ["enorm", "hnorm", "shared_head_norm"]:
            yield f"blk.{layers}.nextn.{norm}.weight", (width,), False
    for layer in range(layers + config.get(HEADS, 0)):
        norms: dict[str, tuple[int, ...]] = {"attn_norm.weight": (width,), f"{second_norm}.weight": (width,)}
        for name, size in (norms | mixer_shapes(config, layer) | mlp_shapes(config)).items():
            yield f"blk.{layer}.{name}", size, layer % 2 == 0 and name.startswith(("attn_v", "attn_qkv", "ffn_down"))


def tensor_type(recipe: str, name: str, size: tuple[int, ...], more_bits: bool) -> Type:
    if len(size) == 1 or "conv1d" in name or "gate_inp" in name:
        return Type.F32
    if recipe != "Q4_K_M" and recipe not in MIXES:
        return Type[recipe]
    if size[-1] % 256 or (recipe in MIXES and size[-2] < 256):
        return Type.Q8_0
    if recipe in MIXES and name.startswith("blk."):
        counts = np.array(list(MIXES[recipe].values()))
        return Type[rng.choice(list(MIXES[recipe]), p=counts / counts.sum())]
    return Type.Q6_K if more_bits else Type.Q4_K


def values(name: str, size: tuple[int, ...], kind: Type) -> Any:
    deviation = 1.0 if name == "token_embd.weight" else size[-1] ** -0.5
    if kind != Type.F32:
        return np.resize(blocks(kind, deviation), gguf.quant_shape_to_byte_shape(size, kind))
    if "norm" in name:
        return np.ones(size, np.float32)
    return (-rng.uniform(0.01, 1, size) if name.endswith("ssm_a") else rng.normal(0, deviation, size)).astype(
        np.float32
    )


def describe(writer: gguf.GGUFWriter, config: Config) -> None:
    rope = config.get("rope_parameters", config)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"] + config.get(HEADS, 0))
    if config.get(HEADS):
        writer.add_nextn_predict_layers(config[HEADS])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope.get("partial_rotary_factor", 1)))
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    if "shared_expert_intermediate_size" in config:
        writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
    if "linear_num_key_heads" in config:
        writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
        writer.add_full_attention_interval(4)
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_state_size(128)
        writer.add_ssm_group_count(config["linear_num_key_heads"])
        writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
        writer.add_ssm_inner_size(config["linear_num_value_heads"] * 128)


def write(config: Config, recipe: str, out: Path) -> None:
    writer = gguf.GGUFWriter(out, ARCHITECTURES[config["model_type"]])
    describe(writer, config)
    plan = [(name, size, tensor_type(recipe, name, size, more_bits)) for name, size, more_bits in tensors(config)]
    for name, size, kind in plan:
        stored = gguf.quant_shape_to_byte_shape(size, kind)
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), int(np.prod(stored)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in plan:
        writer.write_tensor_data(values(*tensor))
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a name that shapes.py knows")
    parser.add_argument("recipe", choices=["Q4_K_M", *MIXES, "Q8_0", "BF16"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--draft-head", action="store_true", help="add Qwen3.5's multi-token prediction head")
    args = parser.parse_args()
    config = shape(args.shape, {"num_hidden_layers": args.layers} if args.layers else None)
    if args.draft_head and "linear_num_key_heads" not in config:
        parser.error(f"{args.shape} has no multi-token prediction head")
    write(config | {HEADS: int(args.draft_head)}, args.recipe, args.out)


if __name__ == "__main__":
    main()
