"""Times the fastest PyTorch-side kernels for the work of `arrays bandwidth` (TB/s) and `arrays attention` (µs).

The delta rule needs the fla-core package.
"""

import json
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from cuda_timing import graph_seconds, normal, rotate

Figures = dict[str, tuple[str, float]]


def bandwidth() -> Figures:
    x, y, weight = normal(32768, 4096), normal(32768, 4096), normal(4096)
    angles = normal(32768, 1, 64, dtype=torch.float32)

    def rate(passes: int, function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> tuple[str, float]:
        compiled = torch.compile(function)
        return "torch.compile", passes * x.nbytes / 1e12 / graph_seconds(lambda: compiled(*inputs), calls=3)

    return {
        "swiglu": rate(3, lambda gate, up: F.silu(gate) * up, x, y),
        "rms_norm": rate(2, lambda rows, scale: F.rms_norm(rows, (4096,), scale, 1e-6), x, weight),
        "rope": rate(2, rotate, x.view(32768, 32, 128), angles.cos(), angles.sin()),
        "softmax": rate(2, lambda rows: rows.softmax(-1), x),
    }


def attention(heads: int, size: int) -> tuple[str, float]:
    q, k, v = (normal(1, count, 8192, size) for count in (heads, heads // 4, heads // 4))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        seconds = graph_seconds(lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), 3)
    return "cuDNN", 1e6 * seconds


def delta_rule(tokens: int) -> tuple[str, float]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k = (F.normalize(normal(1, tokens, 16, 128), dim=-1) for _ in range(2))
    v, beta = normal(1, tokens, 32, 128), normal(1, tokens, 32).sigmoid()
    g = F.logsigmoid(normal(1, tokens, 32, dtype=torch.float32))
    return "fla", 1e6 * graph_seconds(lambda: chunk_gated_delta_rule(q, k, v, g, beta, output_final_state=True), 3)


def main() -> None:
    attentions = {"attention_128": attention(32, 128), "attention_256": attention(16, 256)}
    delta_rules = {f"delta_rule_{tokens}": delta_rule(tokens) for tokens in (2048, 8192)}
    print(json.dumps(bandwidth() | attentions | delta_rules))


if __name__ == "__main__":
    main()
