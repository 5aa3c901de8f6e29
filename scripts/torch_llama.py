"""Times Llama shapes in tuned PyTorch on a CUDA GPU: merged projections, torch.compile and one graph for each step.

The weights are random bf16, and the batch is 1. It prints one line of JSON for each shape, with device time only.
"""

import argparse
import json
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cuda_timing import graph_seconds, normal, rotate
from shapes import SHAPES, Config

DECODE_CONTEXT, PROMPT_TOKENS = 256, 2048


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


def weight(*shape: int) -> Tensor:
    return normal(*shape) * 0.02


def norm(x: Tensor, scale: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], scale, 1e-5)


@torch.compile(dynamic=False, fullgraph=True)
def block(
    x: Tensor, layer: Layer, keys: Tensor, values: Tensor, positions: Tensor, angles: Tensor, mask: Tensor | None
) -> Tensor:
    _, kv_heads, _, head_size = keys.shape
    merged = F.linear(norm(x, layer.attention_norm), layer.qkv).view(1, len(x), -1, head_size).transpose(1, 2)
    q, k, v = merged.split([merged.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    q, k = rotate(q, angles.cos(), angles.sin()), rotate(k, angles.cos(), angles.sin())
    keys[:, :, positions], values[:, :, positions] = k, v
    mixed = F.scaled_dot_product_attention(q, keys, values, mask, is_causal=mask is None, enable_gqa=True)
    x = x + F.linear(mixed.transpose(1, 2).reshape(len(x), -1), layer.out)
    gate, up = F.linear(norm(x, layer.mlp_norm), layer.gate_up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, layer.down)


@torch.compile(dynamic=False)
def greedy(x: Tensor, scale: Tensor, head: Tensor) -> Tensor:
    return F.linear(norm(x[-1:], scale), head).argmax(-1)


class Llama:
    def __init__(self, config: Config) -> None:
        width, mlp, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
        self.kv_heads, self.head_size = config["num_key_value_heads"], config["head_dim"]
        self.layers = [
            Layer(
                attention_norm=1 + weight(width),
                qkv=weight((heads + 2 * self.kv_heads) * self.head_size, width),
                out=weight(width, heads * self.head_size),
                mlp_norm=1 + weight(width),
                gate_up=weight(2 * mlp, width),
                down=weight(width, mlp),
            )
            for _ in range(config["num_hidden_layers"])
        ]
        self.embedding, self.last_norm = weight(config["vocab_size"], width), 1 + weight(width)
        exponents = torch.arange(0, self.head_size, 2, device="cuda") / self.head_size
        self.frequencies = config["rope_theta"] ** -exponents

    def step_seconds(self, count: int, context: int) -> float:
        """The time of a pass over the last `count` tokens of `context`, which is either one token or all of them."""
        slots = torch.arange(context, device="cuda")
        positions, tokens = slots[-count:].clone(), slots[-count:].clone()
        caches = [[weight(1, self.kv_heads, context, self.head_size) for _ in range(2)] for _ in self.layers]

        def step() -> None:
            x, angles = self.embedding[tokens], positions[:, None] * self.frequencies
            mask = (slots <= positions).view(1, 1, 1, -1) if count == 1 else None
            for layer, (keys, values) in zip(self.layers, caches, strict=True):
                x = block(x, layer, keys, values, positions, angles, mask)
            tokens[-1:] = greedy(x, self.last_norm, self.embedding)

        return graph_seconds(step)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    names = parser.parse_args().shapes
    torch._inductor.config.coordinate_descent_tuning = True
    for name in names:
        model = Llama(SHAPES[name])
        decode = 1 / model.step_seconds(1, DECODE_CONTEXT)
        prefill = PROMPT_TOKENS / model.step_seconds(PROMPT_TOKENS, PROMPT_TOKENS)
        print(json.dumps({"shape": name, "prefill_tok_s": round(prefill), "decode_tok_s": round(decode)}), flush=True)


if __name__ == "__main__":
    main()
