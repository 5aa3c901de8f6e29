"""Writes the tests' Gemma, gpt-oss and BERT as GGUF files and MLX folders, with those projects' own converters.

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

import numpy as np
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from make_checkpoint import logits, random_model, random_tokens
from make_fixtures import FIXTURES, write_json
from make_format_fixtures import convert_to_mlx, exact_in_eight_bits, save_logits
from shapes import Config, shape

OUT = FIXTURES / "gemma"
# The models have no tokenizers.
CONVERT = """
import sys, convert_hf_to_gguf
from conversion import bert, gemma, gpt_oss
for model in [bert.BertModel, gemma.Gemma3Model, gemma.Gemma4Model, gpt_oss.GptOssModel]:
    model.set_vocab = lambda self: self._set_vocab_none()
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


@torch.no_grad()
def write_mxfp4(folder: Path) -> list[int]:
    """gpt-oss as it is published, with random codes. transformers decodes them for the reference."""
    model = random_model(shape("tiny-gpt-oss", PACKABLE | {"intermediate_size": 64, "num_local_experts": 3}))
    tensors = {name: weight.bfloat16() for name, weight in model.state_dict().items()}
    for name, weight in model.named_parameters():
        if name.endswith("_proj"):
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(122, 125, blocks.shape[:-1], dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales))
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = model.config.to_diff_dict() | {"architectures": ["GptOssForCausalLM"], "dtype": "bfloat16"}
    rotation = config.pop("rope_parameters")
    published = {"rope_theta": rotation.pop("rope_theta"), "rope_scaling": rotation}
    write_json(folder / "config.json", config | published | {"quantization_config": {"quant_method": "mxfp4"}})
    tokens = random_tokens(model, 12)
    save_logits(folder, tokens, logits(model, tokens))
    return tokens


def write_mlx(source: Path, folder: Path, scratch: Path, tokens: list[int], old_spellings: Config) -> None:
    source = shutil.copytree(source, scratch / folder.name)
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    config.get("text_config", config).update(old_spellings)
    write_json(source / "config.json", config | {"vocab_size": PACKABLE["vocab_size"]})
    for file in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(FIXTURES / "chat" / file, source)
    convert_to_mlx(source, folder, tokens)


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
        mxfp4 = FIXTURES / "gpt-oss-mxfp4"
        # mlx-lm always rounds the ends of YaRN's ramp, which is the default.
        yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
        write_mlx(mxfp4, FIXTURES / "gpt-oss-mlx", scratch, write_mxfp4(mxfp4), {"rope_scaling": yarn})
        runs: list[list[Any]] = [
            [mxfp4, "--outtype", "bf16", "--outfile", FIXTURES / "gpt-oss-mxfp4.gguf"],
            [FIXTURES / "bert", "--outtype", "bf16", "--outfile", FIXTURES / "bert.gguf"],
            [gemma3_source(scratch), "--outtype", "bf16", "--outfile", OUT / "gemma3/model.gguf"],
            [packable, "--outtype", "q8_0", "--fuse-qkv", "--outfile", OUT / "gemma4-packed/model.gguf"],
        ]
        for name in ["gemma4", "gemma4-moe", "gemma4-small"]:
            runs.append([FIXTURES / name, "--outtype", "bf16", "--outfile", OUT / f"{name}.gguf"])
        arguments = ["\n".join(map(str, [with_vocabulary(source, scratch), *flags])) for source, *flags in runs]
        subprocess.run([sys.executable, "-c", CONVERT, *arguments], cwd=args.llama_cpp, check=True)

        write_mlx(packable, OUT / "gemma4-mlx", scratch, tokens, EVERY_FEATURE)
        tokens, _ = packable_source(scratch / "third", shape("tiny-gemma3", PACKABLE))
        old = {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
        write_mlx(scratch / "third", OUT / "gemma3-mlx", scratch, tokens, old)


if __name__ == "__main__":
    main()
