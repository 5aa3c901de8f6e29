"""Writes a tiny model with experts in each quantised form that ferrofuse-lm reads, with its reference's logits.

Codes and scales are random. The weights that they stand for come from gguf, mlx-lm, transformers or
compressed-tensors, and for GPTQ and FP8 blocks that are cut short from the format's definition.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import mlx.nn
import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from mlx.utils import tree_flatten
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.utils import _transform_awq_weights, load_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from make_checkpoint import ANY_SIZES, logits, random_model
from make_fixtures import FIXTURES, write_json
from make_format_fixtures import save_logits
from shapes import Config, shape

OUT = FIXTURES / "quantized"
TOKENS = [3, 14, 15, 9, 26, 5, 31, 8, 0, 7, 27, 23]
SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 32}
EXPERTS = {"num_experts": 3, "moe_intermediate_size": 64}
CONFIG = shape("tiny-qwen3-moe", SIZES | EXPERTS) | {"dtype": "bfloat16"}
# The input of its output projection is one and a half groups of 64.
RAGGED = CONFIG | {"num_attention_heads": 3}

Tensors = dict[str, torch.Tensor]
# From a layer's name and its shape, to its parts and the weight that they stand for.
Quantiser = Callable[[str, int, int], tuple[Tensors, torch.Tensor]]


def projections(model: Any) -> Tensors:
    """Views of the matrices that are quantised, under their layers' names in a checkpoint."""
    found = {}
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            found[name.removesuffix(".weight")] = weight
        elif ".experts." in name:
            experts, kind = name.rsplit(".", 1)
            names = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            for index, expert in enumerate(weight):
                for own, part in zip(names, expert.chunk(len(names)), strict=True):
                    found[f"{experts}.{index}.{own}"] = part
    return found


def quantised(config: Config, quantise: Quantiser) -> tuple[Any, Tensors]:
    """A model with the decoded weights, and the tensors of its checkpoint."""
    model = random_model(config)
    state = model.state_dict().items()
    tensors = {name: weight.bfloat16() for name, weight in state if "_proj" not in name}
    for layer, weight in projections(model).items():
        parts, numbers = quantise(layer, *weight.shape)
        weight.copy_(numbers)
        tensors |= {f"{layer}.{part}": tensor.contiguous() for part, tensor in parts.items()}
    return model, tensors


def save(name: str, config: Config, model: Any, tensors: Tensors) -> Path:
    folder = OUT / name
    folder.mkdir()
    write_json(folder / "config.json", config)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    save_logits(folder, TOKENS, logits(model, TOKENS))
    return folder


def random_scales(shape: tuple[int, ...], size: float, dtype: torch.dtype) -> torch.Tensor:
    return ((torch.rand(shape) + 0.5) * size).to(dtype)


def random_words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def awq(_: str, rows: int, depth: int) -> tuple[Tensors, torch.Tensor]:
    scales = random_scales((depth // 32, rows), 0.02, torch.float16)
    parts = {"qweight": random_words(depth, rows // 8), "qzeros": random_words(depth // 32, rows // 8)}
    theirs = {f"x.{part}": mx.array(tensor.numpy()) for part, tensor in (parts | {"scales": scales.float()}).items()}
    affine = _transform_awq_weights(theirs, {"bits": 4, "group_size": 32})[0]
    numbers = mx.dequantize(affine["x.weight"], affine["x.scales"], affine["x.biases"], group_size=32, bits=4)
    return parts | {"scales": scales}, torch.from_numpy(np.array(numbers))


def packed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Each row as a stream of bits in words. A code of -1 borrows from the next, as in GPTQModel."""
    return (codes.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def gptq(symmetric: bool, group: int) -> Quantiser:
    def quantise(layer: str, rows: int, depth: int) -> tuple[Tensors, torch.Tensor]:
        bits = 8 if layer.endswith("v_proj") else 4
        groups = torch.arange(depth) // (group if group > 0 else depth)
        scales = random_scales((int(groups[-1]) + 1, rows), 0.3 / 2**bits, torch.float16)
        codes, zeros = torch.randint(2**bits, (rows, depth)), torch.randint(2**bits, scales.shape)
        if symmetric:
            zeros.fill_(2 ** (bits - 1))
        parts = {"qweight": packed(codes, bits).T, "qzeros": packed(zeros - 1, bits), "scales": scales}
        parts |= {"g_idx": groups.int(), "bias": torch.zeros(rows, dtype=torch.float16)}
        return parts, scales[groups].T.float() * (codes - zeros[groups].T)

    return quantise


def fp8(height: int, width: int) -> Quantiser:
    def quantise(_: str, rows: int, depth: int) -> tuple[Tensors, torch.Tensor]:
        codes = (torch.randn(rows, depth) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = random_scales((-(-rows // height), -(-depth // width)), 0.001, torch.float32)
        each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :depth]
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * each

    return quantise


def write_fp8() -> None:
    method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    config = CONFIG | {"quantization_config": method | {"weight_block_size": [32, 32]}}
    folder = save("fp8", config, *quantised(CONFIG, fp8(32, 32)))
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **ANY_SIZES)
    save_logits(folder, TOKENS, logits(theirs, TOKENS))

    # The experts are stacked, as transformers holds them.
    model, tensors = quantised(RAGGED, fp8(64, 64))
    experts = "model.layers.0.mlp.experts"
    for stack, names in [("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"])]:
        for end in ["", "_scale_inv"]:
            each = [torch.cat([tensors.pop(f"{experts}.{at}.{name}.weight{end}") for name in names]) for at in range(3)]
            tensors[f"{experts}.{stack}{end}"] = torch.stack(each)
    save("fp8-stacked", RAGGED | {"quantization_config": method | {"weight_block_size": [64, 64]}}, model, tensors)


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float"}
MX = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
NVFP4 = FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
COMPRESSED: dict[str, dict[str, tuple[str, dict[str, Any]]]] = {
    "compressed-integers": {
        "q_proj": ("pack-quantized", INT4 | {"num_bits": 8, "symmetric": False}),
        "k_proj": ("pack-quantized", INT4 | {"strategy": "channel", "group_size": None}),
        "down_proj": ("pack-quantized", INT4 | {"symmetric": False}),
        "_proj": ("pack-quantized", INT4),
    },
    "compressed-floats": {
        "q_proj": ("float-quantized", FP8 | {"strategy": "channel"}),
        "k_proj": ("float-quantized", FP8 | {"strategy": "block", "block_structure": [16, 32]}),
        "v_proj": ("mxfp8-quantized", FP8 | MX),
        "o_proj": ("mxfp4-pack-quantized", FP4 | MX),
        "up_proj": ("float-quantized", FP8 | {"strategy": "tensor"}),
        "_proj": ("nvfp4-pack-quantized", NVFP4),
    },
}


def write_compressed(name: str, kinds: dict[str, tuple[str, dict[str, Any]]]) -> None:
    schemes = {
        end: QuantizationScheme(targets=[f"re:.*{end}$"], weights=QuantizationArgs(**weights), format=kind)
        for end, (kind, weights) in kinds.items()
    }

    def quantise(layer: str, rows: int, depth: int) -> tuple[Tensors, torch.Tensor]:
        end = next(end for end in schemes if layer.endswith(end))
        scheme, args = schemes[end], schemes[end].weights
        grids: dict[str, tuple[int, ...]] = {"tensor": (1,), "channel": (rows, 1), "block": (rows // 16, depth // 32)}
        grid = grids.get(args.strategy) or (rows, depth // args.group_size)
        size = {("int", 4): 0.04, ("int", 8): 0.003, ("float", 4): 0.06, ("float", 8): 0.002}[args.type, args.num_bits]
        # The library decodes 4-bit floats to bf16, so their scales have few bits.
        state = {
            "weight": torch.randn(rows, depth) / 8,
            "weight_scale": random_scales(grid, size, torch.bfloat16).float(),
        }
        if args.scale_dtype == torch.uint8:
            state["weight_scale"] = state["weight_scale"].log2().round().exp2()
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = 2.0 ** torch.randint(8, 12, (1,))
            state["weight_scale"] = (state["weight_scale"] * state["weight_global_scale"]).to(args.scale_dtype).float()
        if not args.symmetric:
            state["weight_zero_point"] = torch.randint(-3, 4, grid, dtype=torch.int8)
        compressor = BaseCompressor.get_value_from_registry(kinds[end][0])
        parts = compressor.compress(state, scheme)
        return parts | {"input_scale": torch.ones(1)}, compressor.decompress(parts, scheme)["weight"].float()

    groups = {f"group_{at}": scheme.model_dump(mode="json") for at, scheme in enumerate(schemes.values())}
    method = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    method |= {"ignore": ["lm_head"], "quantization_status": "compressed", "transform_config": {}}
    save(name, CONFIG | {"quantization_config": method}, *quantised(CONFIG, quantise))


def write_mlx() -> None:
    """All three float modes in one folder. One stack of experts has a global scale for each."""
    config = CONFIG | {
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    folder = save("mlx", config, *quantised(CONFIG, lambda _, *shape: ({"weight": (w := torch.randn(shape) / 8)}, w)))
    model = load_model(folder)[0]
    mxfp4, nvfp4 = {"group_size": 32, "bits": 4, "mode": "mxfp4"}, {"group_size": 16, "bits": 4, "mode": "nvfp4"}
    own = {
        "model.layers.0.self_attn.q_proj": nvfp4,
        "model.layers.0.self_attn.o_proj": {"group_size": 32, "bits": 8, "mode": "mxfp8"},
        "model.layers.0.mlp.gate": {"group_size": 64, "bits": 8},
        "model.layers.0.mlp.switch_mlp.down_proj": nvfp4 | {"global_scale": True},
    }
    mlx.nn.quantize(model, **mxfp4, class_predicate=lambda path, layer: own.get(path, hasattr(layer, "to_quantized")))
    mx.save_safetensors(str(folder / "new.safetensors"), dict(tree_flatten(model.parameters())), {"format": "mlx"})
    (folder / "new.safetensors").replace(folder / "model.safetensors")
    write_json(folder / "config.json", config | {"quantization": mxfp4 | own, "quantization_config": mxfp4 | own})

    model.set_dtype(mx.float32)
    # MLX multiplies by experts with global scales only on a GPU, but decodes them anywhere.
    experts = model.layers[0].mlp.switch_mlp
    each = zip(experts.down_proj.weight, experts.down_proj.scales, experts.down_proj.global_scale, strict=True)
    decoded = [mx.dequantize(w, s, mode="nvfp4", global_scale=g, dtype=mx.float32) for w, s, g in each]
    experts.down_proj = SwitchLinear(64, 64, 3, bias=False)
    experts.down_proj.weight = mx.stack(decoded)
    # An embedding in a float mode gives bf16, which holds its numbers exactly.
    embedded = model.model.embed_tokens(mx.array([TOKENS])).astype(mx.float32)
    save_logits(folder, TOKENS, np.array(model(mx.array([TOKENS]), input_embeddings=embedded)[0]))


GGUF_TENSORS = {
    "token_embd": ("model.embed_tokens.weight", "IQ3_S"),
    "output": ("lm_head.weight", "IQ3_XXS"),
    "blk.0.attn_q": ("model.layers.0.self_attn.q_proj.weight", "IQ2_XXS"),
    "blk.0.attn_k": ("model.layers.0.self_attn.k_proj.weight", "IQ2_XS"),
    "blk.0.attn_v": ("model.layers.0.self_attn.v_proj.weight", "IQ2_S"),
    "blk.0.attn_output": ("model.layers.0.self_attn.o_proj.weight", "MXFP4"),
    "blk.0.ffn_gate_exps": ("gate", "IQ1_S"),
    "blk.0.ffn_up_exps": ("up", "IQ1_M"),
    "blk.0.ffn_down_exps": ("model.layers.0.mlp.experts.down_proj", "NVFP4"),
    "output_norm": ("model.norm.weight", "F32"),
    "blk.0.attn_norm": ("model.layers.0.input_layernorm.weight", "F32"),
    "blk.0.ffn_norm": ("model.layers.0.post_attention_layernorm.weight", "F32"),
    "blk.0.attn_q_norm": ("model.layers.0.self_attn.q_norm.weight", "F32"),
    "blk.0.attn_k_norm": ("model.layers.0.self_attn.k_norm.weight", "F32"),
    "blk.0.ffn_gate_inp": ("model.layers.0.mlp.gate.weight", "F32"),
}


def random_blocks(kind: Any, count: int, size: float, rng: np.random.Generator) -> np.ndarray:
    """Those of many random blocks whose numbers are of about this size."""
    blocks = rng.integers(0, 256, (400 * count, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        sizes = gguf.dequantize(blocks, kind).std(-1)
    return blocks[(size / 2 < sizes) & (sizes < size * 1.5)][:count]


def write_gguf() -> None:
    folder, rng = OUT / "gguf", np.random.default_rng(0)
    folder.mkdir()
    model = random_model(CONFIG | {"hidden_size": 256})
    state = model.state_dict()
    state["gate"], state["up"] = state["model.layers.0.mlp.experts.gate_up_proj"].chunk(2, 1)
    writer = gguf.GGUFWriter(folder / "model.gguf", "qwen3moe")
    sizes = {"block_count": 1, "context_length": 4096, "embedding_length": 256, "feed_forward_length": 128}
    sizes |= {"attention.head_count": 2, "attention.head_count_kv": 1, "attention.key_length": 32}
    sizes |= {"expert_count": 3, "expert_used_count": 2, "expert_feed_forward_length": 64}
    for key, value in sizes.items():
        writer.add_uint32(f"qwen3moe.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e4)
    writer.add_token_list([str(token) for token in range(32)])
    for name, (own, type_name) in GGUF_TENSORS.items():
        weight, kind = state[own], gguf.GGMLQuantizationType[type_name]
        if type_name == "F32":
            writer.add_tensor(f"{name}.weight", weight.numpy())
            continue
        count, size = weight.numel() // gguf.GGML_QUANT_SIZES[kind][0], 300 if type_name == "NVFP4" else 0.1
        blocks = random_blocks(kind, count, size, rng).reshape(*weight.shape[:-1], -1)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
        weight.copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
        if type_name == "NVFP4":
            scales = random_scales((3,), 0.1 / size, torch.float32)
            weight *= scales[:, None, None]
            writer.add_tensor(f"{name}.scale", scales.numpy())
            writer.add_tensor(f"{name}.input_scale", np.full(3, 0.5, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save_logits(folder, TOKENS, logits(model, TOKENS))


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    method = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    save("awq", CONFIG | {"quantization_config": method}, *quantised(CONFIG, awq))
    for name, symmetric, group in [("gptq", True, 64), ("gptq-asymmetric", False, -1)]:
        method = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": symmetric, "desc_act": False}
        save(name, RAGGED | {"quantization_config": method}, *quantised(RAGGED, gptq(symmetric, group)))
    write_fp8()
    for name, kinds in COMPRESSED.items():
        write_compressed(name, kinds)
    write_mlx()
    write_gguf()


if __name__ == "__main__":
    main()
