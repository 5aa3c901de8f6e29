"""Writes the packed blocks of the array tests, with what the `gguf` package and MLX make of them."""

from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

OUT = Path(__file__).parent.parent / "crates/ferrofuse/tests/fixtures/quantized.safetensors"
FORMATS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
ROWS, DEPTH = 2, 256


def random_blocks(name: str, rng: np.random.Generator) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Rows of random bytes that decode to finite numbers, and those numbers."""
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    while True:
        blocks = rng.integers(0, 256, (ROWS, DEPTH // values * size), dtype=np.uint8)
        with np.errstate(invalid="ignore"):
            numbers = gguf.dequantize(blocks, kind)
        if np.isfinite(numbers).all():
            return blocks, numbers


def main() -> None:
    rng = np.random.default_rng(0)
    arrays: dict[str, NDArray[np.generic]] = {}
    for name in FORMATS:
        arrays[f"{name}.words"], arrays[f"{name}.numbers"] = random_blocks(name, rng)

    weights = rng.standard_normal((ROWS, DEPTH), dtype=np.float32)
    weights[1, :32], weights[1, 32:64], weights[1, 64:96] = 0, 1.5, np.abs(weights[1, 64:96]) + 1
    arrays["weights"] = weights
    for bits in [2, 3, 4, 5, 6, 8]:
        for group in [32, 64, 128]:
            parts = mx.quantize(mx.array(weights), group_size=group, bits=bits)
            numbers = mx.dequantize(*parts, group_size=group, bits=bits)
            for part, array in zip(["words", "scales", "biases", "numbers"], [*parts, numbers], strict=True):
                arrays[f"{bits} bits in groups of {group}.{part}"] = np.array(array)
    OUT.parent.mkdir(exist_ok=True)
    save_file(arrays, OUT)


if __name__ == "__main__":
    main()
