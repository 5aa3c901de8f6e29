"""Runs llama.cpp's converter on tiny models that make_fixtures.py wrote. Each file must give its folder's logits."""

import argparse
import importlib
import sys
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).resolve().parent.parent / "crates/ferrofuse-lm/tests/fixtures"
NAMES = ["mixtral", "ministral3", "phi3", "qwen3-next", "lfm2", "lfm2-moe", "lfm3", "glm4-moe-lite"]
NAMES += ["inkling2", "inkling2-loop", "qwen4-exp"]


def without_vocabulary(model: Any) -> None:
    """The models have no tokenizers."""
    model.set_vocab = lambda self: self._set_vocab_none()
    for variant in model.__subclasses__():
        without_vocabulary(variant)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the source folder of llama.cpp")
    parser.add_argument("names", nargs="*", default=NAMES)
    args = parser.parse_args()
    sys.path.insert(0, str(args.llama_cpp))
    converter = importlib.import_module("convert_hf_to_gguf")
    for family in ["llama", "mistral3", "phi", "qwen", "lfm2", "lfm3", "glm", "inkling2", "qwen4exp"]:
        importlib.import_module(f"conversion.{family}")
    without_vocabulary(importlib.import_module("conversion.base").TextModel)
    for name in args.names:
        sys.argv[1:] = [str(FIXTURES / name), "--outtype", "bf16", "--outfile", str(FIXTURES / f"{name}.gguf")]
        # The converter expects a head for multi-token prediction, which transformers does not save.
        sys.argv += ["--no-mtp"] if name.startswith("qwen") else []
        converter.main()


if __name__ == "__main__":
    main()
