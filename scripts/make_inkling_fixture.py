"""Writes a tiny Inkling 2 as it is published, with one layer's experts in NVFP4 and another's in MXFP8.

The codes are random, and transformers decodes them for the reference.
"""

import numpy as np
import torch
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from make_checkpoint import ANY_SIZES, logits, random_model, random_tokens
from make_fixtures import SIZES, save
from shapes import INKLING_LAYERS, TINY_LOOP, shape

# NVFP4's rows are whole blocks of 64.
PACKABLE = {"hidden_size": 64, "intermediate_size": 64, "n_routed_experts": 2, "num_experts_per_tok": 1}


def nvfp4(experts: int, rows: int, depth: int) -> dict[str, torch.Tensor]:
    return {
        "": torch.randint(256, (experts, rows, depth // 2), dtype=torch.uint8),
        "_scale": (torch.rand(experts, rows, depth // 16) * 400).to(torch.float8_e4m3fn),
        "_amax": torch.rand(experts) / 4 + 0.4,
        "_outer_scale_denominator": torch.tensor([2688.0]),
    }


def mxfp8(experts: int, rows: int, depth: int) -> dict[str, torch.Tensor]:
    return {
        "": (torch.randn(experts, rows, depth) * 64).to(torch.float8_e4m3fn),
        "_scale": torch.randint(117, 120, (experts, rows, depth // 32), dtype=torch.uint8),
    }


def main() -> None:
    layers = {"num_hidden_layers": 2, "layer_types": INKLING_LAYERS[:2], "loop_config": TINY_LOOP | {"core_end": 2}}
    model = random_model(shape("tiny-inkling2-loop", SIZES | PACKABLE | layers))
    tokens = random_tokens(model, 12)
    folder = save(model, "inkling2-packed")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith((".w13_weight", ".w2_weight"))]:
        parts = (nvfp4 if ".layers.0." in name else mxfp8)(*tensors[name].shape)
        tensors |= {name + end: part for end, part in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    decoded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **ANY_SIZES)
    expected = {"tokens": np.array(tokens, dtype=np.uint32), "logits": logits(decoded, tokens)}
    save_arrays(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    main()
