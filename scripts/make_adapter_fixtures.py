"""Writes adapters for some of ferrofuse-lm's tiny models, with the logits, loss and gradients that PEFT gives."""

import json
import shutil
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from make_checkpoint import ANY_SIZES
from make_fixtures import FIXTURES, write_json

# The first tokens are a prompt, which the loss does not count.
PROMPT = 9
ADAPTERS: dict[str, dict[str, Any]] = {
    "llama": {"use_rslora": True, "rank_pattern": {"up_proj": 2}, "alpha_pattern": {r"layers\.1\..*\.q_proj": 7}},
    "qwen3.5": {},
    "gemma4-moe": {"target_modules": [f"{name}_proj" for name in ["q", "k", "v", "o", "up"]]},
    "gemma4-small": {},
    "gpt-oss": {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]},
    "gpt2": {"fan_in_fan_out": True},
    # The first has a head of its own, and the second's is tied to its embedding.
    "qwen3": {"target_modules": ["q_proj", "lm_head"]},
    "qwen3.5-moe": {"target_modules": ["q_proj", "lm_head"]},
}


def write_adapter(name: str, options: dict[str, Any]) -> None:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(FIXTURES / name, dtype=torch.float32, **ANY_SIZES)
    config = LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, **{"target_modules": "all-linear"} | options)
    model = get_peft_model(base, config)
    tokens = load_file(FIXTURES / name / "expected.safetensors")["tokens"].long()[None]
    labels = tokens.clone()
    labels[:, :PROMPT] = -100
    output = model(input_ids=tokens, labels=labels, use_cache=False)
    output.loss.backward()

    expected = {"logits": output.logits[0].detach(), "loss": output.loss.detach()}
    for key, factor in model.named_parameters():
        if factor.grad is not None:
            own_name = key.removeprefix("base_model.model.").replace(".language_model.", ".")
            expected[own_name.replace(".default.", ".")] = factor.grad
    folder = FIXTURES / "adapters" / name
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(str(folder))
    (folder / "README.md").unlink()
    path = folder / "adapter_config.json"
    fields = json.loads(path.read_text(encoding="utf-8"))
    write_json(path, fields | {"base_model_name_or_path": name, "target_modules": sorted(fields["target_modules"])})
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    for model_name, changes in ADAPTERS.items():
        write_adapter(model_name, changes)
