"""Scores a small multiple-choice task with lm-evaluation-harness, through `ferrofuse serve` and through transformers."""

import argparse
from typing import Any

import datasets
import lm_eval

from load_test import serve

TOLERANCE = 1e-3
# The first choice is the right one.
QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Rome", "the Loire valley"]),
    ("What do bees make?", ["honey", "milk", "crème brûlée"]),
    ("How many legs has a spider?", ["eight", "six", "one hundred and twelve"]),
    ("Which planet is the largest?", ["Jupiter", "Mars", "the Moon 🌙"]),
    ("What does water become when it freezes?", ["ice", "steam", "a cloud"]),
    ("The river runs past the mill and under the bridge. " * 12 + "What is under it?", ["the river", "the mill", "a"]),
    ("Who wrote Hamlet?", ["William Shakespeare", "Jane Austen", "Homer"]),
    ("What is 2 + 2?", ["4", "5", "22"]),
]


def score(backend: str, arguments: dict[str, Any], **options: Any) -> tuple[float, list[tuple[float, bool]]]:
    """The accuracy, and for each choice its log-likelihood and whether it is the greedy one."""
    rows = datasets.Dataset.from_list([{"question": question, "choices": choices} for question, choices in QUESTIONS])
    task = {
        "task": "facts",
        "custom_dataset": lambda **_: {"test": rows},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    outcome = lm_eval.simple_evaluate(backend, arguments, [task], bootstrap_iters=0, **options)
    choices = [choice for sample in outcome["samples"]["facts"] for choice in sample["filtered_resps"]]
    return outcome["results"]["facts"]["acc,none"], choices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    with serve(args.binary, args.model, ["--dtype", "f32", "--cache-memory", "400M"]) as server:
        arguments = {"model": args.model, "base_url": f"{server.url}/completions", "tokenizer_backend": "huggingface"}
        accuracy, ours = score("local-completions", arguments, batch_size=4)
    expected, theirs = score("hf", {"pretrained": args.model, "dtype": "float32"}, device="cpu")
    worst = max(abs(own[0] - other[0]) for own, other in zip(ours, theirs, strict=True))
    print(f"accuracy {accuracy} and {expected}; {len(ours)} log-likelihoods differ by at most {worst:.1e}")
    assert worst < TOLERANCE and accuracy == expected
    assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]


if __name__ == "__main__":
    main()
