"""Writes the GGUF files and the MLX folder of ferrofuse-lm's tests, with llama.cpp's and mlx-lm's own converters.

The logits beside them are transformers' and mlx-lm's, and the token ids are SentencePiece's.
"""

import argparse
import io
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import sentencepiece
import torch
from safetensors.numpy import save_file

from make_checkpoint import logits, random_model, random_tokens
from make_fixtures import FIXTURES, PROMPTS, write_json
from shapes import Config, shape

# The converter knows real tokenizers only, by their hashes.
CONVERT = """
import sys, convert_hf_to_gguf, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
for arguments in sys.argv[1:]:
    sys.argv[1:] = arguments.split("\\n")
    convert_hf_to_gguf.main()
"""
HYBRID = {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 3, "vocab_size": 288, "head_dim": 16}
DENSE = {"hidden_size": 32, "intermediate_size": 32, "attention_bias": True}
TEXTS = [*PROMPTS, "  the   other 12345\n\n\tthing ", "中文 and 日本語 🙂"]


def save_logits(folder: Path, tokens: list[int], rows: np.ndarray) -> None:
    save_file({"tokens": np.array(tokens, dtype=np.uint32), "logits": rows}, folder / "expected.safetensors")


@torch.no_grad()
def exact_in_eight_bits(model: Any) -> None:
    """Makes each matrix integers times a power of two, with a 127 in each run of 16, so that Q8_0 loses nothing."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "conv1d" not in name:
            weight.copy_((weight * 512).round().clamp(-127, 127) / 512)
            weight[..., ::16] = torch.where(weight[..., ::16] < 0, -127, 127) / 512


def write_hybrid(config: Config, source: Path, out: Path) -> list[int]:
    model = random_model(config)
    exact_in_eight_bits(model)
    tokens = random_tokens(model, 12)
    save_logits(out, tokens, logits(model, tokens))
    model.save_pretrained(source, save_original_format=False)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(FIXTURES / "chat" / name, source)
    return tokens


def convert_to_mlx(source: Path, folder: Path, tokens: list[int]) -> None:
    """Replaces the folder by mlx-lm's 4-bit model, with its logits for these tokens."""
    shutil.rmtree(folder, ignore_errors=True)
    mlx_lm.convert(str(source), str(folder), quantize=True, q_bits=4, q_group_size=32, dtype="bfloat16")
    model = mlx_lm.load(str(folder))[0]
    model.set_dtype(mx.float32)
    for path in folder.iterdir():
        if path.name not in ["config.json", "model.safetensors"]:
            path.unlink()
    save_logits(folder, tokens, np.array(model(mx.array([tokens]))[0]))


def write_mlx(source: Path, tokens: list[int]) -> None:
    folder = FIXTURES / "mlx"
    # mlx-lm knows a text model by the name of the whole.
    source = shutil.copytree(source, source.with_name("for-mlx"))
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    write_json(source / "config.json", config | HYBRID | {"model_type": "qwen3_5_moe"})
    convert_to_mlx(source, folder, tokens)


def write_sentencepiece(out: Path) -> None:
    trained = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "remove_extra_whitespaces": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROMPTS),
        model_writer=trained,
        vocab_size=380,
        normalization_rule_name="identity",
        **options,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = list(range(pieces.vocab_size()))
    writer = gguf.GGUFWriter(out / "sentencepiece.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces.id_to_piece(ids))
    writer.add_token_scores(pieces.get_score(ids))
    writer.add_token_types([2 if i == 0 else 3 if pieces.is_control(i) else 6 if pieces.is_byte(i) else 1 for i in ids])
    writer.add_bos_token_id(pieces.bos_id())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    write_json(out / "sentencepiece.json", [[text, pieces.encode(text, add_bos=True)] for text in TEXTS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the source folder of llama.cpp")
    args = parser.parse_args()
    out, joined = FIXTURES / "gguf", FIXTURES / "gguf-joined"
    for folder in [out, joined]:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    write_sentencepiece(out)
    with tempfile.TemporaryDirectory() as scratch:
        source, dense = Path(scratch) / "hybrid", Path(scratch) / "dense"
        write_hybrid(shape("tiny-qwen3.5", HYBRID | DENSE), dense, joined)
        tokens = write_hybrid(shape("tiny-qwen3.5-moe", HYBRID), source, out)
        write_mlx(source, tokens)
        runs: list[list[Any]] = [
            [source, "--outtype", "q8_0", "--no-mtp", "--outfile", out / "hybrid-Q8_0.gguf"],
            [FIXTURES / "chat", "--outtype", "bf16", "--split-max-tensors", 12, "--outfile", out / "chat-BF16.gguf"],
            [dense, "--outtype", "q8_0", "--no-mtp", "--fuse-qkv", "--outfile", joined / "dense-Q8_0.gguf"],
            [FIXTURES / "chat", "--outtype", "bf16", "--fuse-qkv", "--outfile", joined / "chat-BF16.gguf"],
        ]
        arguments = ["\n".join(map(str, run)) for run in runs]
        subprocess.run([sys.executable, "-c", CONVERT, *arguments], cwd=args.llama_cpp, check=True)


if __name__ == "__main__":
    main()
