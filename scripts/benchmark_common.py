"""What the suites of benchmark.py share: running ferrofuse, its benches and its peers."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import shapes
from benchmark_report import Figure

Suite = Callable[[argparse.Namespace], Iterator[Figure]]

SCRIPTS = Path(__file__).parent
ROOT = SCRIPTS.parent
RATES = {"prefill": "prefill_tok_s", "decode": "decode_tok_s"}
ARRAY_WORK = {
    "gelu": "GELU written out, 16M elements",
    "softmax": "softmax written out",
    "sum_axis_0": "sum over axis 0, 4096²",
    "sum_axis_1": "sum over axis 1, 4096²",
    "matmul": "matmul, 1024³",
    "matvec": "one row by 4096², stored as [out, in]",
    "matvec_transposed": "one row by 4096², stored as [in, out]",
    "tiny_adds": "100 chained adds on 4 elements",
    "swiglu": "SwiGLU written out",
    "rms_norm": "RMS norm written out",
    "rope": "RoPE written out",
    "attention_128": "causal attention, 32/8 heads of 128",
    "attention_256": "causal attention, 16/4 heads of 256",
    "delta_rule_2048": "gated delta rule, 2,048 tokens",
    "delta_rule_8192": "gated delta rule, 8,192 tokens",
    "fft": "`fft` of 256 × 1,024",
    "rfft": "`rfft` of 256 × 1,024",
    "cholesky": "`cholesky` of 512²",
    "svd": "`svd` of 512²",
}
NETWORKS = {
    "gpt2": "GPT-2, one token after 128",
    "minilm": "MiniLM on 128 tokens",
    "resnet": "ResNet-18",
    "resnet_gradient": "ResNet-18's gradient",
    "depthwise": "depthwise 3 × 3 on 56 × 56 × 96",
    "lstm_gradient": "an LSTM's gradient",
}
CARGO_TARGETS = {
    "ferrofuse": [],
    "arrays": ["-p", "ferrofuse", "--features", "cuda,fft,linalg", "--bench", "arrays"],
    "networks": ["-p", "ferrofuse-nn", "--features", "ferrofuse/cuda", "--bench", "networks"],
}


@cache
def build(name: str) -> str:
    """Builds one of the targets for release and returns its executable."""
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics", *CARGO_TARGETS[name]]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT).stdout.splitlines()
    return str([path for line in lines if (path := json.loads(line).get("executable"))][-1])


def executable(args: argparse.Namespace, name: str = "ferrofuse") -> str:
    """The one that the flag of that name gives, or else a fresh build."""
    return getattr(args, name) or build(name)


def output_of(*command: object, device: str = "auto") -> str:
    """Runs a program, or a script of this folder."""
    words = [str(word) for word in command]
    if words[0].endswith(".py"):
        words[:1] = [sys.executable, str(SCRIPTS / words[0])]
    environment = os.environ | {"FERROFUSE_DEVICE": device}
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout.strip()


def run(*command: object, device: str = "auto") -> Any:
    """The JSON on the last line of a command's output, or in all of it."""
    output = output_of(*command, device=device)
    return json.loads(output if output.startswith("{\n") else output.splitlines()[-1])


def first_device(args: argparse.Namespace, backend: str) -> str:
    backends = run(executable(args), "devices", "--json")["backends"]
    return str(next(each["devices"][0] for each in backends if each["name"] == backend))


def in_turns(rounds: int, *contenders: Callable[[], dict[str, float]]) -> list[dict[str, float]]:
    """Each contender's median figures over some rounds in which they alternate."""
    results = [[contender() for contender in contenders] for _ in range(rounds)]
    return [
        {key: statistics.median(row[index][key] for row in results) for key in results[0][index]}
        for index in range(len(contenders))
    ]


def network_figures(args: argparse.Namespace, *flags: object) -> Iterator[Figure]:
    for program, times in run("network_peers.py", executable(args, "networks"), *flags).items():
        name, batch = program.split(":")
        yield Figure(f"{NETWORKS[name]}, batch {batch}", "ms", times["ms"], "PyTorch", times["peer_ms"])


def server_figures(
    args: argparse.Namespace, name: str, model: object, load: tuple[int, int, int], *flags: object
) -> Iterator[Figure]:
    """Drafts are off, because replies to random tokens repeat themselves, which flatters lookup."""
    clients, prompt, new = load
    sizes = ("--clients", clients, "--prompt-tokens", prompt, "--new-tokens", new)
    report = run("load_test.py", executable(args), model, *sizes, "--draft", "none", *flags)
    name = f"{name}, {clients} × {prompt:,} / {new}"
    yield Figure(name, "tokens/s", report["output_tok_s"])
    yield Figure(f"{name}: first token, median", "ms", report["first_token_ms"]["median"])
    yield Figure(f"{name}: between tokens, 99th percentile", "ms", report["inter_token_ms"]["p99"])


def finetune_figure(args: argparse.Namespace, shape: str, device: str, dtype: str, length: int, steps: int) -> Figure:
    """LoRA of rank 8 on four examples a step. PEFT gets the faster of autocast and none."""
    with shape_folder(shape) as folder:
        shared = (folder, "--random-weights", "--device", device, "--dtype", dtype, "--batch", 4, "--steps", steps)
        data = ("--data", folder / "ids.jsonl")
        peer = run("peft_bench.py", *shared, *data, "--length", length)
        ours = run(executable(args), "finetune", *shared, *data, "--out", folder.with_name("run"), "--json")
    key = "median_tokens_per_s"
    theirs = max(rate for name, rate in peer.items() if name.endswith(key))
    return Figure(f"{shape} in {dtype}, 4 × {length} tokens a step", "tokens/s", ours[key], "PEFT", theirs)


@contextmanager
def shape_folder(name: str, **changes: object) -> Iterator[Path]:
    """A temporary folder with the config.json of a shape, for `--random-weights`."""
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, name)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(shapes.shape(name) | {"dtype": "bfloat16"} | changes))
        yield folder
