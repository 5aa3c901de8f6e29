"""Compares `ferrofuse logits` with the reference in a folder that make_checkpoint.py wrote.

The tokens go in all at once, in uneven passes, and mostly one by one. Further flags, such as --device and --dtype,
are passed on to ferrofuse.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


def relative_error(command: list[str], expected: np.ndarray) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "logits.npy")
        subprocess.run([*command, "--out", str(out)], check=True)
        actual = np.load(out)
    if actual.shape != expected.shape:
        return float("inf")
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("binary")
    parser.add_argument("folder", type=Path)
    parser.add_argument("tolerance", type=float)
    parser.add_argument("--model", help="run this conversion of the folder's model instead")
    args, flags = parser.parse_known_args()

    expected = np.load(args.folder / "logits.npy")
    tokens = (args.folder / "tokens.txt").read_text()
    command = [args.binary, "logits", args.model or str(args.folder), "--tokens", tokens, *flags]
    splits = [str(len(expected)), f"2,1,{len(expected) // 2}", "5"]
    worst = np.max([relative_error([*command, "--passes", passes], expected) for passes in splits])
    print(f"{args.folder}: relative error {worst:.1e}")
    sys.exit(0 if worst <= args.tolerance else 1)


if __name__ == "__main__":
    main()
