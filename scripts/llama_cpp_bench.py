"""Times llama.cpp on the CPU, and prints the keys of `ferrofuse bench --json`.

It needs llama-cpp-python, which pip builds for this processor. Each rate is the better of the medians with and
without flash attention.
"""

import argparse
import json
import os
import random
import statistics
import time

from llama_cpp import Llama

RUNS = 3


def load(args: argparse.Namespace, flash: bool) -> Llama:
    context = max(1024, args.prompt_tokens + args.new_tokens)
    threads = {"n_threads": args.threads, "n_threads_batch": args.threads}
    return Llama(args.file, n_ctx=context, flash_attn=flash, verbose=False, **threads)


def rates(model: Llama, prompt: int, new: int) -> tuple[float, float]:
    """Tokens a second in reading a prompt, and then in single steps."""
    tokens = [random.randrange(100, 1000) for _ in range(prompt + new)]
    model.reset()
    start = time.perf_counter()
    model.eval(tokens[:prompt])
    prefilled = time.perf_counter()
    for token in tokens[prompt:]:
        model.eval([token])
    return prompt / (prefilled - start), new / (time.perf_counter() - prefilled)


def median_rates(args: argparse.Namespace, flash: bool) -> tuple[float, float]:
    model = load(args, flash)
    model.eval([100] * 8)
    prefill, decode = zip(*(rates(model, args.prompt_tokens, args.new_tokens) for _ in range(RUNS)), strict=True)
    return statistics.median(prefill), statistics.median(decode)


def start_ms(args: argparse.Namespace) -> float:
    start = time.perf_counter()
    model = load(args, flash=True)
    model.eval(list(range(100, 100 + args.prompt_tokens)))
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", metavar="FILE.gguf")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--start", action="store_true", help="time loading the model and reading one prompt instead")
    args = parser.parse_args()
    if args.start:
        print(json.dumps({"start_ms": round(start_ms(args), 1)}))
        return
    prefill, decode = zip(*(median_rates(args, flash) for flash in (True, False)), strict=True)
    print(json.dumps({"prefill_tok_s": round(max(prefill), 1), "decode_tok_s": round(max(decode), 1)}))


if __name__ == "__main__":
    main()
