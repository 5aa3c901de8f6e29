"""Writes what the tests of files, printing and RoPE scalings expect, using NumPy, safetensors and transformers.

With --check FOLDER it instead reads the files that the tests leave there under FERROFUSE_KEEP_FILES=FOLDER.
"""

import argparse
import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

FIXTURES = Path(__file__).resolve().parent.parent / "crates/ferrofuse/tests/array/fixtures"
DTYPES = {"bool": "?", "f16": "f2", "f32": "f4", "f64": "f8"} | {
    f"{kind}{8 * size}": f"{kind}{size}" for kind in "ui" for size in (1, 2, 4, 8)
}
COUNTING = np.arange(24).reshape(2, 3, 4)
TRAINED = {"original_max_position_embeddings": 64}
SCALINGS: dict[str, dict[str, Any]] = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "proportional": {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.4},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
    "yarn": {"rope_type": "yarn", "factor": 4.0, **TRAINED},
    "yarn_betas": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4, "beta_slow": 0.5, "truncate": False, **TRAINED},
    "yarn_mscale": {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.7, **TRAINED},
    "yarn_given": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 0.9, **TRAINED},
    "longrope": {
        "rope_type": "longrope",
        "factor": 4.0,
        "short_factor": [1 + pair / 8 for pair in range(8)],
        "long_factor": [2.0 + pair for pair in range(8)],
        **TRAINED,
    },
}


def npy(array: NDArray[Any], version: int = 1) -> bytes:
    out = io.BytesIO()
    np.lib.format.write_array(out, array, version=(version, 0))
    return out.getvalue()


def write_files() -> None:
    typed: dict[str, Any] = {name: COUNTING.astype(code) for name, code in DTYPES.items()}
    np.savez_compressed(FIXTURES / "types.npz", **typed)
    floats = typed["f32"]
    forms = {
        "version2": npy(floats, 2),
        "version3": npy(floats, 3),
        "fortran": npy(np.asfortranarray(floats)),
        "big_endian": npy(floats.astype(">f4")),
        "big_endian_fortran": npy(np.asfortranarray(COUNTING.astype(">i2"))),
        "scalar": npy(np.array(7, "i4")),
        "empty": npy(np.zeros((2, 0), "f4")),
        "complex": npy(np.zeros(1, "c8")),
        "records": npy(np.zeros(1, [("a", "i4")])),
    }
    with zipfile.ZipFile(FIXTURES / "forms.npz", "w") as archive:
        for name, data in forms.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), data)
    np.save(FIXTURES / "f32.npy", floats)
    tensors = {name: torch.from_numpy(array) for name, array in typed.items()}
    tensors |= {"bf16": tensors["f32"].bfloat16(), "f8": tensors["f32"].to(torch.float8_e4m3fn)}
    save_file(tensors, FIXTURES / "types.safetensors", metadata={"format": "pt"})


def write_printed() -> None:
    rng = np.random.default_rng(0)
    specials = [1.5, np.nan, -np.inf, np.inf, -0.0]
    arrays: list[NDArray[Any]] = [
        (COUNTING - 5).astype("i1"),
        COUNTING[0] % 3 == 0,
        np.array([True, True]),
        np.array([0, 2**32 - 1], "u4"),
        (np.arange(60) * 37).astype("i4"),
        np.zeros((2, 0), "f4"),
        np.zeros((1, 1, 2, 1), "f4"),
        rng.normal(size=(2, 9)).astype("f4"),
        rng.normal(size=(2, 11)).astype("f2"),
        rng.normal(size=7),
        (rng.normal(size=8) * 10.0 ** rng.integers(-9, 9, 8)).astype("f4"),
        np.array([1e-200, 0, 2.5]),
        np.arange(7 * 2 * 80, dtype="i2").reshape(7, 2, 80),
        (np.arange(1001) / 8).astype("f4"),
        *(np.array(values, "f4") for values in (specials, [*specials, 1e-5], [np.nan], [1, 1001], [1e6], [1e-4, 0.1])),
        *(np.array(value, "f4") for value in (1, 0.1, 1e-5, 1.5e20, np.nan, 0)),
        np.array(True),
        np.array(-3, "i4"),
    ]
    # Each array is followed by the bytes of its text.
    named: dict[str, Any] = {}
    for index, array in enumerate(arrays):
        named |= {f"{index}": array, f"{index}.text": np.frombuffer(str(array).encode(), "u1")}
    np.savez_compressed(FIXTURES / "printed.npz", **named)


def write_scalings() -> None:
    """For heads of 16 and a base of 1,000: each pair's frequency and then the attention factor, at two lengths."""
    lines = []
    for name, scaling in SCALINGS.items():
        config = LlamaConfig(head_dim=16, max_position_embeddings=64, rope_parameters={"rope_theta": 1000.0, **scaling})
        for length in (64, 100):
            frequencies, factor = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config, seq_len=length)
            numbers = [float(f"{number:.9g}") for number in [*frequencies.tolist(), factor]]
            lines.append(json.dumps([name, length, numbers]))
    (FIXTURES / "rope_scalings.jsonl").write_text("\n".join(lines) + "\n")


def check(folder: Path) -> None:
    tensors = load_file(folder / "all.safetensors")
    archives = [np.load(folder / name) for name in ("plain.npz", "compressed.npz")]
    for name, code in DTYPES.items():
        for got in [np.load(folder / f"{name}.npy"), tensors[name].numpy(), *(archive[name] for archive in archives)]:
            np.testing.assert_array_equal(got, COUNTING.astype(code).T, strict=True)
    voids = torch.from_numpy(np.load(folder / "bf16.npy").view("i2")).view(torch.bfloat16)
    assert voids.tolist() == tensors["bf16"].tolist() == COUNTING.T.tolist()
    with safe_open(folder / "all.safetensors", "pt") as file:
        assert file.metadata() == {"note": 'a "quoted" é'}
    print("NumPy and safetensors read every file")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    if args.check:
        check(args.check)
        return
    FIXTURES.mkdir(exist_ok=True)
    write_files()
    write_printed()
    write_scalings()


if __name__ == "__main__":
    main()
