"""Writes the grids of the IQ1, IQ2 and IQ3 formats as signed bytes, from llama.cpp's `gguf` package."""

from pathlib import Path

import numpy as np
from gguf import quants

OUT = Path(__file__).parent.parent / "crates/ferrofuse-ir/src/format/grids"
# Each file's format, and what its entries are multiplied by.
GRIDS = {
    "iq1": ("IQ1_S", 8),
    "iq2_xxs": ("IQ2_XXS", 1),
    "iq2_xs": ("IQ2_XS", 1),
    "iq2_s": ("IQ2_S", 1),
    "iq3_xxs": ("IQ3_XXS", 1),
    "iq3_s": ("IQ3_S", 1),
}


def main() -> None:
    OUT.mkdir(exist_ok=True)
    for name, (format_name, factor) in GRIDS.items():
        decoder = getattr(quants, format_name)
        decoder.init_grid()
        (OUT / f"{name}.bin").write_bytes((decoder.grid * factor).astype(np.int8).tobytes())


if __name__ == "__main__":
    main()
