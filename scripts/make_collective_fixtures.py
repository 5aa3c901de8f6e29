"""Writes what each collective gives on each rank, for groups of 1 to 4, as NumPy computes it from all ranks' inputs.

A gradient is that of the sum of all ranks' outputs, weighted by a cosine wave, by central differences.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

FIXTURE = Path(__file__).resolve().parent.parent / "crates/ferrofuse/tests/fixtures/collectives.npz"
SHAPE = (4, 12, 2)


def to_all(x: Array, result: Array) -> Array:
    return np.stack([result] * len(x))


# From the inputs of all ranks to their outputs, both along a first axis.
OPS: dict[str, Callable[[Array], Array]] = {
    "all_sum": lambda x: to_all(x, np.add.reduce(x, dtype=x.dtype)),
    "all_max": lambda x: to_all(x, x.max(0)),
    "all_min": lambda x: to_all(x, x.min(0)),
    "all_gather": lambda x: to_all(x, np.concatenate(x)),
    "sum_scatter": lambda x: np.stack(np.split(np.add.reduce(x, dtype=x.dtype), len(x))),
    "broadcast": lambda x: to_all(x, x[-1]),
    "send_and_recv": lambda x: np.concatenate([x, np.concatenate([x[:1], x[:-1]])], axis=1),
}


def gradient(op: Callable[[Array], Array], x: Array) -> Array:
    def loss(x: Array) -> float:
        output = op(x)
        return float((output * np.cos(np.arange(output.size)).reshape(output.shape)).sum())

    steps = np.eye(x.size).reshape(-1, *x.shape) / 64
    return np.array([(loss(x + step) - loss(x - step)) * 32 for step in steps]).reshape(x.shape)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rng = np.random.default_rng(0)
    # Distinct values, whose sums every type of their kind holds exactly.
    distinct = rng.permutation(np.prod(SHAPE)).reshape(SHAPE) - 48
    inputs = {
        "Float": distinct / 4,
        "Signed": distinct // 2,
        "Unsigned": (distinct + 48) // 2,
        "Bool": rng.random(SHAPE) < 0.4,
    }
    arrays: dict[str, Any] = dict(inputs)
    for name, op in OPS.items():
        for size in range(1, SHAPE[0] + 1):
            arrays |= {f"{name} {size} {kind}": op(x[:size]) for kind, x in inputs.items()}
            arrays[f"{name} {size} gradient"] = gradient(op, inputs["Float"][:size])
    arrays = {name: array.astype(np.float32) for name, array in arrays.items()}
    np.savez_compressed(FIXTURE, **arrays)


if __name__ == "__main__":
    main()
