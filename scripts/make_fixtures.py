"""Writes the tiny models of ferrofuse-lm's tests, and what transformers makes of them.

With --smollm2 it also records the replies of HuggingFaceTB/SmolLM2-135M-Instruct, which it downloads.
"""

import argparse
import copy
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer, PreTrainedTokenizerFast

from make_checkpoint import logits, random_model, random_tokens, randomise
from shapes import Config, shape

FIXTURES = Path(__file__).resolve().parent.parent / "crates/ferrofuse-lm/tests/fixtures"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# More tokens than a page of the cache or a chunk of the delta rule holds.
TOKENS = 70
# Small, and as few of them multiples of 8 as the families allow.
SIZES = {"hidden_size": 20, "intermediate_size": 27, "vocab_size": 37, "head_dim": 6}
EXPERTS = {"num_experts": 5, "moe_intermediate_size": 7}
HYBRID = {"head_dim": 16, "linear_key_head_dim": 6, "linear_value_head_dim": 5}
QWEN4 = HYBRID | {"indexer_head_dim": 6}
GEMMA4 = {"sliding_window": 9, "final_logit_softcapping": 2.5, "global_head_dim": 18}
MODELS: dict[str, Config] = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 9},
    "qwen2": {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "qwen3": {},
    "qwen3-moe": EXPERTS | {"mlp_only_layers": [0]},
    "qwen3.5": HYBRID,
    "qwen3.5-moe": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 9},
    "gemma3": {"sliding_window": 9},
    "gemma4": GEMMA4,
    "gemma4-moe": GEMMA4 | EXPERTS,
    "gemma4-small": GEMMA4 | {"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": 37},
    "gpt-oss": {"sliding_window": 9, "swiglu_limit": 1.5},
    "mixtral": {"intermediate_size": 7},
    "ministral3": {},
    "phi3": {"hidden_size": 24, "head_dim": 8, "sliding_window": 9},
    "qwen3-next": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 9},
    "lfm2": {},
    "lfm2-moe": EXPERTS,
    "lfm3": {"sliding_window": 9, "head_dim": 8},
    "glm4-moe-lite": {"moe_intermediate_size": 7},
    "qwen4": QWEN4,
    "qwen4-moe": QWEN4 | EXPERTS | {"shared_expert_intermediate_size": 9},
    "qwen4-exp": QWEN4 | EXPERTS | {"shared_expert_intermediate_size": 9, "indexer_compress_ratio": 4},
    "inkling2": {"intermediate_size": 7, "vocab_size": 40},
    "inkling2-loop": {"intermediate_size": 7, "vocab_size": 40},
    "gpt2": {"n_inner": 27, "n_positions": 75, "scale_attn_by_inverse_layer_idx": True},
}
# The models whose attention is of a kind that only they have, and whose gradient is recorded too.
WITH_GRADIENT = ["glm4-moe-lite", "inkling2-loop", "qwen4", "qwen4-moe"]
# Rotations for the Llama model. Its 70 tokens pass the 24 at which dynamic NTK and LongRoPE switch.
TRAINED = {"original_max_position_embeddings": 24}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SCALINGS: list[Config] = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2.5},
    {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.7},
    {"rope_type": "dynamic", "factor": 3.0},
    YARN | {"beta_fast": 16, "beta_slow": 0.1, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5},
    YARN | {"attention_factor": 0.8},
    {"rope_type": "longrope", "factor": 4.0, "short_factor": [1, 1.5, 2], "long_factor": [2, 3, 7]} | TRAINED,
]

PROMPTS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "What is 1234 + 4321? Explain each step.",
    "Write a Python function that reverses a string.",
    "Où est le café le plus proche? Réponds en français, s'il te plaît 😊",
]
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "  Grüße <b> & 'you' "},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nHello"},
    {"role": "user", "content": "Bye"},
]
PARAMETERS = {"z": {"default": 1e-7, "enum": [1, 2.0, None, True]}, "a": {}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "météo", "description": 'a < "b" 😊\n', "parameters": PARAMETERS}}]


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n", encoding="utf-8")


def save(model: Any, name: str, shard_size: str = "1GB") -> Path:
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    model.bfloat16().save_pretrained(folder, max_shard_size=shard_size)
    (folder / "generation_config.json").unlink(missing_ok=True)
    return folder


def write_model(name: str, changes: Config) -> None:
    sizes = {"n_embd": 20, "vocab_size": 37} if name == "gpt2" else SIZES
    model = random_model(shape(f"tiny-{name}", sizes | changes))
    tokens = random_tokens(model, TOKENS)
    expected = {"tokens": np.array(tokens, dtype=np.uint32), "logits": logits(model, tokens)}
    if name in WITH_GRADIENT:
        ids = torch.tensor([tokens])
        loss = torch.nn.functional.cross_entropy(model(ids[:, :-1], use_cache=False).logits[0], ids[0, 1:])
        (gradient,) = torch.autograd.grad(loss, model.get_input_embeddings().weight)
        expected["gradient"] = gradient[: SIZES["vocab_size"]].numpy()
    save_file(expected, save(model, name) / "expected.safetensors")


@torch.no_grad()
def write_bert() -> None:
    """Saved with the head of pre-training, which gives its names a prefix."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 20, "intermediate_size": 27, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = AutoModelForMaskedLM.from_config(
        AutoConfig.for_model("bert", vocab_size=37, max_position_embeddings=75, **sizes)
    )
    for name, weight in model.named_parameters():
        randomise(name.lower(), weight)
    tokens = random_tokens(model, TOKENS)
    states = model.eval().bert(torch.tensor([tokens])).last_hidden_state[0].numpy()
    save_file(
        {"tokens": np.array(tokens, dtype=np.uint32), "states": states}, save(model, "bert") / "expected.safetensors"
    )


def write_scalings() -> None:
    """The Llama model's logits under each rotation, at the end of a pass before the switch and of one after it."""
    folder = FIXTURES / "llama"
    tokens = torch.tensor([load_file(folder / "expected.safetensors")["tokens"].tolist()])
    cases = []
    for scaling in SCALINGS:
        fields = {"rope_parameters": scaling | {"rope_theta": 1e4}, "max_position_embeddings": 24}
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **copy.deepcopy(fields))
        first = model(tokens[:, :20])
        second = model(tokens[:, 20:], past_key_values=first.past_key_values)
        rows = torch.cat([first.logits[0, -1], second.logits[0, -1]]).tolist()
        cases.append({"config": fields, "logits": [round(value, 6) for value in rows]})
    write_json(FIXTURES / "scalings.json", cases)


def tiny_tokenizer() -> Any:
    """A byte-level tokenizer with a few merges, which starts each plain text with <s>."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet, specials = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "</s>", "<turn>"]
    trainer = trainers.BpeTrainer(
        vocab_size=275, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(["the theory of the other thing, then the end"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def greedy(model: Any, prompt: list[int], count: int, **options: Any) -> list[int]:
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options)
    reply: list[int] = output[0, len(prompt) :].tolist()
    return reply


def write_chat_model() -> None:
    """A sharded model with a tokenizer and a template."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (FIXTURES / "template.jinja").read_text(encoding="utf-8")
    changes = {"vocab_size": len(tokenizer), "tie_word_embeddings": False, "bos_token_id": 0, "eos_token_id": 1}
    model = random_model(shape("tiny-llama", SIZES | changes | {"max_position_embeddings": 1024}))

    prompt = tokenizer.apply_chat_template([{"role": "user", "content": PROMPTS[0]}], add_generation_prompt=True)
    reply = greedy(model, prompt["input_ids"], 24)
    options = {"tools": TOOLS, "enable_thinking": False}
    rendered = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True, tokenize=False, **options)
    expected = {
        "question": PROMPTS[0],
        "prompt": prompt["input_ids"],
        "reply": reply,
        "text": tokenizer.decode(reply, skip_special_tokens=True),
        "penalised_reply": greedy(model, prompt["input_ids"], 24, repetition_penalty=1.8),
        "conversation": CONVERSATION,
        "variables": options,
        "rendered": rendered,
    }
    folder = save(model, "chat", shard_size="20KB")
    tokenizer.save_pretrained(folder)
    write_json(folder / "tokenizer.json", json.loads((folder / "tokenizer.json").read_text(encoding="utf-8")))
    write_json(folder / "expected.json", expected)


def write_smollm2_replies() -> None:
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    template = AutoTokenizer.from_pretrained(SMOLLM2)
    # AutoTokenizer splits digits differently from the tokenizer.json that the model was trained with.
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json"))
    cases = []
    for question in PROMPTS:
        messages = [{"role": "user", "content": question}]
        text = template.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer.encode(str(text), add_special_tokens=False).ids
        cases.append({"question": question, "prompt_tokens": len(prompt), "reply": greedy(model, prompt, 40)})
    write_json(FIXTURES / "smollm2.json", cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, metavar="NAME", help="write just these models")
    parser.add_argument("--smollm2", action="store_true")
    args = parser.parse_args()
    for name in args.only or MODELS:
        write_model(name, MODELS[name])
    if not args.only:
        write_bert()
        write_scalings()
        write_chat_model()
    if args.smollm2:
        write_smollm2_replies()


if __name__ == "__main__":
    main()
