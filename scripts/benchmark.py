"""Runs ferrofuse beside its peers, and writes the tables and the chart of docs/benchmarks.md.

Each suite's figures are kept in docs/benchmarks/SUITE.json, so suites can run on different machines. With no suite,
only the tables and the chart are written again.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmark_report import Figure, write_report

SCRIPTS = Path(__file__).parent
ROOT = SCRIPTS.parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
}


def run(*command: object, device: str = "auto") -> Any:
    """The JSON on the last line of a command's output, or in all of it."""
    words = [str(word) for word in command]
    if words[0].endswith(".py"):
        words[:1] = [sys.executable, str(SCRIPTS / words[0])]
    environment = os.environ | {"FERROFUSE_DEVICE": device}
    output = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout.strip()
    return json.loads(output if output.startswith("{\n") else output.splitlines()[-1])


def in_turns(rounds: int, *contenders: Callable[[], dict[str, float]]) -> list[dict[str, float]]:
    """Each contender's median figures over some rounds in which they alternate."""
    results = [[contender() for contender in contenders] for _ in range(rounds)]
    return [
        {key: statistics.median(row[index][key] for row in results) for key in results[0][index]}
        for index in range(len(contenders))
    ]


def bench_shape(args: argparse.Namespace, shape: str, prompt: int, new: int, *flags: object) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, SCRIPTS / "shapes.py", shape, folder], check=True)
        sizes = ["--prompt-tokens", prompt, "--new-tokens", new]
        return run(args.binary, "bench", folder, "--random-weights", "--json", *sizes, *flags)


def gpu_rates(args: argparse.Namespace, shape: str, *flags: object) -> dict[str, float]:
    prefill = bench_shape(args, shape, 2048, 1, "--runs", 9, *flags)["prefill_tok_s"]
    return {"prefill": prefill, "decode": bench_shape(args, shape, 128, 128, *flags)["decode_tok_s"]}


def gpu_models(args: argparse.Namespace) -> Iterator[Figure]:
    for shape in ("smollm2-135m", "llama-3.2-1b", "llama-3.1-8b"):
        ours, peer = gpu_rates(args, shape, "--device", "cuda"), run("torch_llama.py", shape)
        for phase, key in RATES.items():
            yield Figure(f"{shape} {phase}", "tokens/s", ours[phase], "tuned PyTorch", peer[key])


def gpu_more(args: argparse.Namespace) -> Iterator[Figure]:
    cuda = ("--device", "cuda")
    variants: list[tuple[str, str, tuple[object, ...]]] = [
        ("qwen3.5-0.8b", "", cuda),
        ("qwen3.5-9b", "", cuda),
        ("llama-3.1-8b", " at 4 bits", (*cuda, "--bits", 4)),
        ("llama-3.2-1b", " through Vulkan", ("--device", "wgpu")),
        ("qwen3.5-0.8b", " through Vulkan", ("--device", "wgpu")),
    ]
    for shape, how, flags in variants:
        for phase, rate in gpu_rates(args, shape, *flags).items():
            yield Figure(f"{shape}{how}, {phase}", "tokens/s", rate)
    decodes: list[tuple[str, str, int, tuple[object, ...]]] = [
        ("llama-3.2-1b", "with top-p", 128, ("--temperature", 0.8, "--top-p", 0.9)),
        ("llama-3.1-8b", "of a batch of 32", 128, ("--batch", 32)),
        ("llama-3.1-8b", "at a context of 32,768", 32768 - 128, ("--runs", 1)),
    ]
    for shape, how, prompt, flags in decodes:
        rate = bench_shape(args, shape, prompt, 128, *cuda, *flags)["decode_tok_s"]
        yield Figure(f"{shape}, decode {how}", "tokens/s", rate)


def gguf_figures(args: argparse.Namespace, name: str, file: Path, on_h100: dict[str, float]) -> Iterator[Figure]:
    """llama.cpp's rates were recorded on an H100, and say nothing of another card."""
    backends = run(args.binary, "devices", "--json")["backends"]
    card = next(backend["devices"][0] for backend in backends if backend["name"] == "cuda")
    decodes = {f"decode, batch {n}": (128, "--batch", n, "--runs", 3 if n == 1 else 1) for n in (1, 4, 16, 64)}
    for phase, flags in (decodes | {"prefill": (2048, "--new-tokens", 4)}).items():
        report = run(args.binary, "bench", file, "--device", "cuda", "--json", "--prompt-tokens", *flags)
        rate = report["prefill_tok_s" if phase == "prefill" else "decode_tok_s"]
        peer, theirs = ("llama.cpp", on_h100[phase]) if "H100" in card else (None, None)
        yield Figure(f"{name} {phase}", "tokens/s", rate, peer, theirs)


def gpu_gguf(args: argparse.Namespace) -> Iterator[Figure]:
    recorded = json.loads((ROOT / "docs" / "benchmarks" / "peers" / "llama-cpp-h100.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        for shape, theirs in recorded.items():
            subprocess.run([sys.executable, SCRIPTS / "make_gguf.py", shape, "Q4_K_M", file], check=True)
            yield from gguf_figures(args, f"{shape} Q4_K_M", file, theirs)


def gpu_kernels(args: argparse.Namespace) -> Iterator[Figure]:
    peers = run("torch_kernels.py")
    for part, unit in (("bandwidth", "TB/s"), ("attention", "µs")):
        for key, ours in run(args.arrays, part, device="cuda").items():
            yield Figure(ARRAY_WORK[key], unit, ours, *peers[key])


def cpu_arrays(args: argparse.Namespace) -> Iterator[Figure]:
    rounds = [(run(args.arrays, "table", device="cpu"), run("array_peers.py")) for _ in range(args.rounds)]
    for key in rounds[0][0]:
        peers = sorted((theirs[key] for _, theirs in rounds), key=lambda peer: peer[1])
        yield Figure(ARRAY_WORK[key], "ms", statistics.median(ours[key] for ours, _ in rounds), *peers[len(peers) // 2])
    for ops in (2_000, 20_000, 200_000, 2_000_000):
        figures = run(args.arrays, "chain", ops, device="cpu")
        yield Figure(f"build and evaluate {ops:,} chained ops", "ms", figures["ms"])
        yield Figure(f"memory for {ops:,} chained ops", "MB", figures["kb"] / 1e3)


def cpu_models(args: argparse.Namespace) -> Iterator[Figure]:
    threads = ("--threads", args.threads)

    def ours(model: object) -> dict[str, float]:
        report = run(args.binary, "bench", model, "--device", "cpu", "--json", *threads)
        return {key: report[key] for key in RATES.values()}

    def our_start() -> dict[str, float]:
        start = time.perf_counter()
        run(args.binary, "generate", SMOLLM2, "--prompt", "Why is the sky blue?", "--max-tokens", 1, "--json", *threads)
        return {"start_ms": 1e3 * (time.perf_counter() - start)}

    def compare(file: Path) -> Iterator[Figure]:
        mine, peer = in_turns(args.rounds, lambda: ours(file), lambda: run("llama_cpp_bench.py", file, *threads))
        for phase, key in RATES.items():
            yield Figure(f"{file.stem} {phase}", "tokens/s", mine[key], "llama.cpp", peer[key])

    for file in args.gguf:
        yield from compare(file)
    peer_start = ("llama_cpp_bench.py", args.gguf[0], "--start", "--prompt-tokens", 36, *threads)
    mine, peer = in_turns(5, our_start, lambda: run(*peer_start))
    yield Figure("start to first token", "ms", mine["start_ms"], "llama.cpp", peer["start_ms"])


SUITES = {
    "gpu-models": gpu_models,
    "gpu-more": gpu_more,
    "gpu-gguf": gpu_gguf,
    "gpu-kernels": gpu_kernels,
    "cpu-models": cpu_models,
    "cpu-arrays": cpu_arrays,
}


def build(*target: str) -> str:
    """Builds a target for release and returns its executable."""
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics", *target]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT).stdout.splitlines()
    return str([path for line in lines if (path := json.loads(line).get("executable"))][-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--gguf", nargs="+", type=Path, help="for cpu-models: GGUF files, SmolLM2's BF16 first")
    parser.add_argument("--threads", type=int, default=2, help="for cpu-models")
    parser.add_argument("--rounds", type=int, default=3, help="for cpu-models and cpu-arrays")
    parser.add_argument("--binary", help="a built ferrofuse; by default cargo builds it")
    parser.add_argument("--arrays", help="a built `arrays` benchmark; by default cargo builds it")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    if "cpu-models" in args.suites and not args.gguf:
        parser.error("cpu-models needs --gguf")
    if any(suite.endswith(("models", "more", "gguf")) for suite in args.suites):
        args.binary = args.binary or build()
    if any(suite.endswith(("kernels", "arrays")) for suite in args.suites):
        args.arrays = args.arrays or build("-p", "ferrofuse", "--features", "cuda", "--bench", "arrays")

    folder = ROOT / "docs" / "benchmarks"
    folder.mkdir(exist_ok=True)
    for suite in args.suites:
        figures = []
        for figure in SUITES[suite](args):
            print(figure, flush=True)
            figures.append(json.dumps(asdict(figure), ensure_ascii=False))
        (folder / f"{suite}.json").write_text("[\n" + ",\n".join(figures) + "\n]\n")
    write_report(folder, folder.with_suffix(".md"))


if __name__ == "__main__":
    main()
