"""Writes a tiny Qwen3.5 with a multi-token prediction head, as a folder and through llama.cpp's converter.

transformers does not load that head, so the drafts beside it come from its `MtpLayer` with the same weights.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from make_checkpoint import random_model, random_tokens, randomise
from make_fixtures import FIXTURES
from shapes import shape

# The converter knows real tokenizers only, by their hashes.
CONVERT = """
import convert_hf_to_gguf, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
convert_hf_to_gguf.main()
"""
SIZES = {"num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": 288, "head_dim": 16, "hidden_size": 20}
STORED_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}
PROMPT, DEPTH = 9, 3


def drafts(model: Any, head: Any, tokens: torch.Tensor) -> torch.Tensor:
    """The logits of each draft, if the model has read the prompt and the tokens after that are taken as given."""
    text = model.model.language_model
    states = text(input_ids=tokens[:, :PROMPT]).last_hidden_state
    for length in range(PROMPT, PROMPT + DEPTH):
        embedded, positions = text.embed_tokens(tokens[:, 1 : length + 1]), torch.arange(length)[None]
        rotation = text.rotary_emb(embedded, positions.expand(3, 1, -1))
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        states = torch.cat([states, head(embedded, states, rotation, mask, positions, None)[:, -1:]], dim=1)
    logits: torch.Tensor = model.lm_head(states[0, PROMPT:])
    return logits


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder of llama.cpp's source")
    args = parser.parse_args()
    model = random_model(shape("tiny-qwen3.5", SIZES | {"intermediate_size": 24, "mtp_num_hidden_layers": 1}))
    text = model.model.language_model
    head = MtpLayer(text.config, type(text.layers[1]), type(text.norm), layer_idx=1).eval()
    stored = {}
    for name, weight in head.named_parameters():
        randomise(name, weight)
        module, rest = name.split(".", 1)
        stored[f"mtp.{STORED_NAMES[module]}.{rest}"] = weight.bfloat16()
    tokens = torch.tensor([random_tokens(model, PROMPT + DEPTH)])
    expected = {"tokens": tokens[0].to(torch.uint32), "logits": drafts(model, head, tokens)}

    folder = FIXTURES / "qwen3.5-mtp"
    shutil.rmtree(folder, ignore_errors=True)
    model.bfloat16().save_pretrained(folder, save_original_format=False)
    (folder / "generation_config.json").unlink(missing_ok=True)
    save_file(load_file(folder / "model.safetensors") | stored, folder / "both")
    (folder / "both").replace(folder / "model.safetensors")
    with tempfile.TemporaryDirectory() as scratch:
        source = shutil.copytree(folder, Path(scratch) / "model")
        for name in ["tokenizer.json", "tokenizer_config.json"]:
            shutil.copy(FIXTURES / "chat" / name, source)
        arguments = [str(source), "--outtype", "bf16", "--outfile", f"{folder}.gguf"]
        subprocess.run([sys.executable, "-c", CONVERT, *arguments], cwd=args.llama_cpp, check=True)
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    main()
