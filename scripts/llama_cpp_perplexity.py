"""Prints llama.cpp's perplexity for GGUF files on a text, over the windows that `ferrofuse perplexity` scores."""

import argparse
from pathlib import Path

import llama_cpp
import numpy as np


def perplexity(path: Path, text: bytes, context: int, threads: int) -> float:
    options = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads, "logits_all": True, "verbose": False}
    model = llama_cpp.Llama(str(path), **options)
    tokens, start = model.tokenize(text), model.tokenize(b"")[:1]
    surprises = []
    for first in range(0, len(tokens) - context + 1, context):
        window = start + tokens[first + len(start) : first + context]
        model.reset()
        model.eval(window)
        logits = model.scores[context // 2 : context - 1]
        shifted = logits - logits.max(-1, keepdims=True)
        surprises.append(np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(logits)), window[context // 2 + 1 :]])
    return float(np.exp(np.mean(surprises)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    for path in args.models:
        print(f"{perplexity(path, args.text.read_bytes(), args.context, args.threads):.4f}  {path}", flush=True)


if __name__ == "__main__":
    main()
