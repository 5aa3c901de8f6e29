"""Times LoRA steps in transformers with PEFT, as `ferrofuse finetune` makes them, and prints a line of JSON.

Both train every linear layer of the blocks by AdamW with clipping, and keep the factors in f32. MODEL is a folder or a
Hub id. --data is written with the random examples that are used, for `finetune` to train on the same.
"""

import argparse
import json
import random
import resource
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}


def load(args: argparse.Namespace) -> Any:
    with torch.device(args.device):
        if args.random_weights:
            base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=DTYPES[args.dtype])
        else:
            base = AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[args.dtype])
    config = LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    return get_peft_model(base.to(args.device), config).train()


def step_seconds(model: Any, tokens: torch.Tensor, steps: int, autocast: bool) -> list[float]:
    factors = [factor for factor in model.parameters() if factor.requires_grad]
    optimizer = torch.optim.AdamW(factors, lr=2e-4, weight_decay=0, fused=True)
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(factors, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        times.append(time.perf_counter() - start)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=15)
    args = parser.parse_args()

    model, draw = load(args), random.Random(0)
    rows = [draw.choices(range(model.config.vocab_size), k=args.length) for _ in range(args.batch)]
    if args.data:
        args.data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows), encoding="utf-8")
    tokens = torch.tensor(rows, device=args.device)

    # Autocast, which transformers' Trainer turns on for bf16, is not always the faster, so both are reported.
    report: dict[str, float] = {}
    for name, autocast in [("", False), ("autocast_", True)][: 2 if args.dtype == "bf16" else 1]:
        seconds = statistics.median(step_seconds(model, tokens, args.steps, autocast))
        report[f"{name}median_tokens_per_s"] = tokens.numel() / seconds
        if tokens.is_cuda:
            report[f"{name}peak_bytes"] = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
    print(json.dumps(report | {"peak_resident_kib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}))


if __name__ == "__main__":
    main()
