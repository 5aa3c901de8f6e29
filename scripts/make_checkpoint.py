"""Writes a checkpoint with random weights, and the f32 logits that transformers gives for it.

FOLDER gets config.json, bf16 safetensors, tokens.txt and logits.npy, which check_logits.py reads.
"""

import argparse
import copy
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from shapes import SHAPES, Config, shape

# The grouped kernels for experts refuse odd sizes.
ANY_SIZES = {"experts_implementation": "eager"}


def auto_class(config: Config) -> Any:
    return AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM


def randomise(name: str, weight: torch.Tensor) -> None:
    """Keeps activations near unit size and norms away from one, so that any mistake moves the logits."""
    if name.endswith("A_log"):
        weight.uniform_(-5, 1)  # Some heads remember for hundreds of tokens, and some forget at once.
    elif name.endswith("sinks"):
        weight.normal_(1, 1)
    elif name.endswith(("norm.scale", "_input.query")):
        weight.normal_(0, 1)
    elif weight.ndim > 1:
        weight.normal_(0, weight.shape[-1] ** -0.5)
    elif "norm" in name or ".ln_" in name:
        weight.add_(torch.randn_like(weight), alpha=0.2)
    else:
        weight.normal_(0, 0.3)
    weight.copy_(weight.bfloat16())


@torch.no_grad()
def random_model(config: Config, seed: int = 0, device: str = "cpu") -> Any:
    """An f32 model whose weights bf16 holds exactly."""
    torch.manual_seed(seed)
    with torch.device(device):
        parsed = AutoConfig.for_model(**copy.deepcopy(config))
        model = auto_class(config).from_config(parsed, dtype=torch.float32, **ANY_SIZES)
    for name, weight in model.named_parameters():
        randomise(name, weight)
        # Gemma 4 leaves the scaling of its scores to these norms. Without it, f32's rounding alone exceeds 1e-4.
        if config["model_type"].startswith("gemma4") and name.endswith("k_norm.weight"):
            weight.div_(4)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.copy_(torch.empty_like(buffer).uniform_(0.5, 1.5).bfloat16())
        elif name.endswith(("expert_bias", "e_score_correction_bias")):
            randomise(name, buffer)
    return model.eval()


def random_tokens(model: Any, count: int) -> list[int]:
    config = model.config.get_text_config()
    return torch.randint(getattr(config, "unpadded_vocab_size", config.vocab_size), (count,)).tolist()


@torch.no_grad()
def logits(model: Any, tokens: list[int]) -> np.ndarray:
    rows: np.ndarray = model(input_ids=torch.tensor([tokens], device=model.device)).logits[0].float().cpu().numpy()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=JSON", help="change a field of the config")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=150)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    changes = (change.split("=", 1) for change in args.set)
    config = shape(args.name, {key: json.loads(value) for key, value in changes})
    model = random_model(config, args.seed, args.device)
    tokens = random_tokens(model, args.tokens)
    exact = logits(model, tokens)
    model.bfloat16().save_pretrained(args.folder, max_shard_size="4GB")
    (args.folder / "tokens.txt").write_text(",".join(map(str, tokens)))
    np.save(args.folder / "logits.npy", exact)

    half = auto_class(config).from_pretrained(args.folder, dtype=torch.bfloat16, **ANY_SIZES).to(args.device)
    error = np.linalg.norm(logits(half, tokens) - exact) / np.linalg.norm(exact)
    print(f"transformers in bf16 has a relative error of {error:.1e}")


if __name__ == "__main__":
    main()
