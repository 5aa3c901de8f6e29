"""Writes the packed blocks of the array tests, with what the `gguf` package, MLX and PyTorch make of them."""

from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import save_file

OUT = Path(__file__).parent.parent / "crates/ferrofuse/tests/fixtures/quantized.safetensors"
FORMATS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
GRID_FORMATS = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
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


def float_formats(rng: np.random.Generator) -> dict[str, NDArray[np.generic]]:
    """The formats whose codes are floats. Their scales are near each other, so that every group counts in a sum."""
    arrays: dict[str, NDArray[np.generic]] = {}
    mxfp4 = rng.integers(0, 256, (ROWS, DEPTH // 32, 17), dtype=np.uint8)
    mxfp4[..., 0] = rng.integers(124, 129, mxfp4.shape[:2])
    nvfp4 = rng.integers(0, 256, (ROWS, DEPTH // 64, 36), dtype=np.uint8)
    nvfp4[..., :4] = rng.integers(0, 24, (*nvfp4.shape[:2], 4))
    nvfp4[0, 0, :2] = 0, 0x7F
    for name, blocks in [("MXFP4", mxfp4.reshape(ROWS, -1)), ("NVFP4", nvfp4.reshape(ROWS, -1))]:
        arrays[f"{name}.words"] = blocks
        arrays[f"{name}.numbers"] = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])

    # Every code but the two that are NaN.
    finite = np.array([code for code in range(256) if code % 128 != 127], dtype=np.uint8)
    codes = rng.permutation(np.resize(finite, ROWS * DEPTH)).reshape(ROWS, DEPTH)
    exponents = rng.integers(120, 125, (ROWS, DEPTH // 32), dtype=np.uint8)
    for name, mode, stream in [("planar MXFP4", "mxfp4", codes[:, : DEPTH // 2]), ("MXFP8", "mxfp8", codes)]:
        words = np.ascontiguousarray(stream).view(np.uint32)
        numbers = mx.dequantize(mx.array(words), mx.array(exponents), mode=mode, dtype=mx.float32)
        arrays |= {f"{name}.words": words, f"{name}.scales": exponents, f"{name}.numbers": np.array(numbers)}
    values = torch.from_numpy(codes).view(torch.float8_e4m3fn).float().numpy()
    for group in [32, 64, 128]:
        name, scales = f"FP8 in groups of {group}", rng.uniform(0.01, 0.03, (ROWS, DEPTH // group)).astype(np.float32)
        arrays |= {
            f"{name}.words": codes,
            f"{name}.scales": scales,
            f"{name}.numbers": values * scales.repeat(group, 1),
        }
    return arrays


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
    for name in GRID_FORMATS:
        arrays[f"{name}.words"], arrays[f"{name}.numbers"] = random_blocks(name, rng)
    arrays |= float_formats(rng)
    OUT.parent.mkdir(exist_ok=True)
    save_file(arrays, OUT)


if __name__ == "__main__":
    main()
