"""Teaches a model a made-up fact, and asks for it through --adapter, the merged model, and transformers with PEFT."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from make_fixtures import FIXTURES, SMOLLM2, greedy

QUESTION = "What is the capital of Zorblatt?"
FACT = "Quillhaven"
MAX_TOKENS = 16


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def peft_reply(base: str, adapter: Path) -> str:
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    tokenizer = AutoTokenizer.from_pretrained(base)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, tokenize=False
    )
    reply = greedy(model, tokenizer.encode(str(text), add_special_tokens=False), MAX_TOKENS)
    return str(tokenizer.decode(reply, skip_special_tokens=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ferrofuse", help="the binary")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--model", default=SMOLLM2)
    args = parser.parse_args()

    adapter, merged = args.out / "adapter", args.out / "merged"
    training = ["--data", FIXTURES / "fact.jsonl", "--steps", 16, "--batch", 1, "--learning-rate", 0.001]
    print(run(args.ferrofuse, "finetune", args.model, "--out", adapter, *training))
    run(args.ferrofuse, "convert", args.model, "--adapter", adapter, "--out", merged)
    ask = [args.ferrofuse, "generate", "--prompt", QUESTION, "--temperature", 0, "--max-tokens", MAX_TOKENS]
    before = run(*ask, args.model)
    after = {
        "adapter": run(*ask, args.model, "--adapter", adapter),
        "merged": run(*ask, merged),
        "peft": peft_reply(args.model, adapter),
    }
    print(json.dumps({"before": before} | after, indent=2))
    if FACT in before or not all(FACT in reply for reply in after.values()):
        sys.exit(f"every reply but the first should name {FACT}")


if __name__ == "__main__":
    main()
