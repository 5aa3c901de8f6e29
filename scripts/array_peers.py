"""Times NumPy, PyTorch and torch.compile on the work of `arrays table`, and prints the best of them in milliseconds.

With the argument `numerics`, it times eager PyTorch on the work of `arrays numerics`.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def gelu(library: Any, x: Any) -> Any:
    return 0.5 * x * (1.0 + library.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def softmax(library: Any, x: Any) -> Any:
    if library is torch:
        return x.softmax(-1)
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def tiny_adds(_: Any, x: Any) -> Any:
    for _ in range(100):
        x = x + 1.0
    return x


WORK: dict[str, tuple[Callable[[Any, Any], Any], tuple[int, ...], int]] = {
    "gelu": (gelu, (4096, 4096), 7),
    "softmax": (softmax, (4096, 4096), 7),
    "sum_axis_0": (lambda _, x: x.sum(0), (4096, 4096), 31),
    "sum_axis_1": (lambda _, x: x.sum(1), (4096, 4096), 31),
    "matmul": (lambda _, x: x @ x, (1024, 1024), 31),
    "matvec": (lambda _, x: x[:1] @ x.T, (4096, 4096), 31),
    "matvec_transposed": (lambda _, x: x[:1] @ x, (4096, 4096), 31),
    "tiny_adds": (tiny_adds, (4,), 1001),
}


def median_ms(work: Callable[[Any, Any], Any], library: Any, x: Any, rounds: int) -> float:
    times = []
    for _ in range(2 + rounds):
        start = time.perf_counter()
        work(library, x)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[2:])


def numerics() -> dict[str, float]:
    square = torch.randn(512, 512)
    work = {
        "fft": (lambda _, x: torch.fft.fft(x), torch.randn(256, 1024, dtype=torch.complex64), 201),
        "rfft": (lambda _, x: torch.fft.rfft(x), torch.randn(256, 1024), 201),
        "cholesky": (lambda _, x: torch.linalg.cholesky(x), square @ square.T + 512 * torch.eye(512), 101),
        "svd": (lambda _, x: torch.linalg.svd(x), square, 7),
    }
    return {name: median_ms(function, torch, x, rounds) for name, (function, x, rounds) in work.items()}


def main() -> None:
    if sys.argv[1:] == ["numerics"]:
        print(json.dumps(numerics()))
        return
    best = {}
    for name, (work, shape, rounds) in WORK.items():
        x = torch.randn(shape)
        times = {
            "NumPy": median_ms(work, np, x.numpy(), rounds),
            "PyTorch": median_ms(work, torch, x, rounds),
            "torch.compile": median_ms(torch.compile(work), torch, x, rounds),
        }
        best[name] = min(times.items(), key=lambda entry: entry[1])
    print(json.dumps(best))


if __name__ == "__main__":
    main()
