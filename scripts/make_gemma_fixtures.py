"""Writes the Gemma models of ferrofuse-lm's tests as GGUF files and MLX folders, with those projects' own converters.

It starts from what make_fixtures.py wrote. The logits beside the files are transformers' and mlx-lm's.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
from safetensors.numpy import load_file

from make_checkpoint import logits, random_model, random_tokens
from make_fixtures import FIXTURES, write_json
from make_format_fixtures import exact_in_eight_bits, save_logits
from shapes import Config, shape

OUT = FIXTURES / "gemma"
# The models have no tokenizers.
CONVERT = """
import sys, convert_hf_to_gguf, conversion.gemma
conversion.gemma.Gemma3Model.set_vocab = conversion.gemma.Gemma4Model.set_vocab = lambda self: self._set_vocab_none()
for arguments in sys.argv[1:]:
    sys.argv[1:] = arguments.split("\\n")
    convert_hf_to_gguf.main()
"""
# Whole groups, so that every matrix can be packed. mlx-lm gives routers groups of 64.
PACKABLE = {"hidden_size": 64, "intermediate_size": 32, "head_dim": 8, "vocab_size": 37, "sliding_window": 5}
EVERY_FEATURE = {
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 37,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 3,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}


def fresh(name: str) -> Path:
    folder = OUT / name
    folder.mkdir(parents=True)
    return folder


def gemma3_source(scratch: Path) -> Path:
    """A GGUF file cannot say how scores are scaled, so this one has logits of its own."""
    source = shutil.copytree(FIXTURES / "gemma3", scratch / "gemma3")
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    config["text_config"]["query_pre_attn_scalar"] = config["text_config"]["head_dim"]
    config["text_config"] |= {"layer_types": ["sliding_attention"] * 5 + ["full_attention"], "num_hidden_layers": 6}
    model = random_model(config)
    tokens = load_file(source / "expected.safetensors")["tokens"].tolist()[:24]
    save_logits(fresh("gemma3"), tokens, logits(model, tokens))
    model.bfloat16().save_pretrained(source)
    return source


def with_vocabulary(source: Path, scratch: Path) -> Path:
    """A copy with as much of a tokenizer as the converter needs, which counts its tokens."""
    copy = shutil.copytree(source, scratch / f"{source.name}-counted")
    write_json(copy / "tokenizer.json", {"model": {"vocab": [""] * PACKABLE["vocab_size"]}, "added_tokens": []})
    return copy


def packable_source(source: Path, config: Config) -> tuple[list[int], np.ndarray]:
    model = random_model(config)
    exact_in_eight_bits(model)
    tokens = random_tokens(model, 12)
    model.save_pretrained(source)
    return tokens, logits(model, tokens)


def write_mlx(source: Path, name: str, tokens: list[int], old_spellings: Config) -> None:
    source = shutil.copytree(source, source.with_name(name))
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    config["text_config"] |= old_spellings
    write_json(source / "config.json", config | {"vocab_size": PACKABLE["vocab_size"]})
    for file in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(FIXTURES / "chat" / file, source)
    folder = OUT / name
    mlx_lm.convert(str(source), str(folder), quantize=True, q_bits=4, q_group_size=32, dtype="bfloat16")
    model = mlx_lm.load(str(folder))[0]
    model.set_dtype(mx.float32)
    for path in folder.iterdir():
        if path.name not in ["config.json", "model.safetensors"]:
            path.unlink()
    save_logits(folder, tokens, np.array(model(mx.array([tokens]))[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the source folder of llama.cpp")
    args = parser.parse_args()
    shutil.rmtree(OUT, ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        packable = scratch / "packable"
        tokens, rows = packable_source(packable, shape("tiny-gemma4-small", PACKABLE | EVERY_FEATURE))
        save_logits(fresh("gemma4-packed"), tokens, rows)
        runs: list[list[Any]] = [
            [gemma3_source(scratch), "--outtype", "bf16", "--outfile", OUT / "gemma3/model.gguf"],
            [packable, "--outtype", "q8_0", "--fuse-qkv", "--outfile", OUT / "gemma4-packed/model.gguf"],
        ]
        for name in ["gemma4", "gemma4-moe", "gemma4-small"]:
            runs.append([FIXTURES / name, "--outtype", "bf16", "--outfile", OUT / f"{name}.gguf"])
        arguments = ["\n".join(map(str, [with_vocabulary(source, scratch), *flags])) for source, *flags in runs]
        subprocess.run([sys.executable, "-c", CONVERT, *arguments], cwd=args.llama_cpp, check=True)

        write_mlx(packable, "gemma4-mlx", tokens, EVERY_FEATURE)
        tokens, _ = packable_source(scratch / "third", shape("tiny-gemma3", PACKABLE))
        old = {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
        write_mlx(scratch / "third", "gemma3-mlx", tokens, old)


if __name__ == "__main__":
    main()
