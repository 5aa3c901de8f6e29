"""The suites of benchmark.py that run on the CPU."""

import argparse
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmark_common import (
    ARRAY_WORK,
    RATES,
    Suite,
    executable,
    finetune_figure,
    in_turns,
    network_figures,
    run,
    server_figures,
)
from benchmark_report import Figure

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def arrays(args: argparse.Namespace) -> Iterator[Figure]:
    rounds = [
        (run(executable(args, "arrays"), "table", device="cpu"), run("array_peers.py")) for _ in range(args.rounds)
    ]
    for key in rounds[0][0]:
        peers = sorted((theirs[key] for _, theirs in rounds), key=lambda peer: peer[1])
        yield Figure(ARRAY_WORK[key], "ms", statistics.median(ours[key] for ours, _ in rounds), *peers[len(peers) // 2])
    for ops in (2_000, 20_000, 200_000, 2_000_000):
        figures = run(executable(args, "arrays"), "chain", ops, device="cpu")
        yield Figure(f"build and evaluate {ops:,} chained ops", "ms", figures["ms"])
        yield Figure(f"memory for {ops:,} chained ops", "MB", figures["kb"] / 1e3)


def models(args: argparse.Namespace) -> Iterator[Figure]:
    threads = ("--threads", args.threads)

    def ours(model: object) -> dict[str, float]:
        report = run(executable(args), "bench", model, "--device", "cpu", "--json", *threads)
        return {key: report[key] for key in RATES.values()}

    def our_start() -> dict[str, float]:
        start = time.perf_counter()
        run(
            executable(args),
            "generate",
            SMOLLM2,
            "--prompt",
            "Why is the sky blue?",
            "--max-tokens",
            1,
            "--json",
            *threads,
        )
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


@contextmanager
def one_core() -> Iterator[None]:
    """Programs that start meanwhile get one core, and choose their threads by that."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def numerics(args: argparse.Namespace) -> Iterator[Figure]:
    bench = executable(args, "arrays")
    with one_core():
        ours, peer = in_turns(
            args.rounds, lambda: run(bench, "numerics", device="cpu"), lambda: run("array_peers.py", "numerics")
        )
    return (Figure(ARRAY_WORK[key], "ms", ours[key], "PyTorch", peer[key]) for key in ours)


def networks(args: argparse.Namespace) -> Iterator[Figure]:
    return network_figures(args, "--rounds", args.rounds)


def drafts(args: argparse.Namespace) -> Iterator[Figure]:
    flags = ("--rounds", args.rounds, "--device", "cpu", "--threads", args.threads)
    for case in run("draft_bench.py", executable(args), *flags):
        name = f"{case['prompts']}, `--draft {case['draft']}`: {case['accepted']} of {case['drafted']} accepted"
        yield Figure(name, "tokens/s", case["tok_s"], "no drafts", case["plain_tok_s"])


def server(args: argparse.Namespace) -> Iterator[Figure]:
    for clients in (1, 8):
        flags = ("--device", "cpu", "--threads", args.threads)
        yield from server_figures(args, "SmolLM2-135M", SMOLLM2, (clients, 32, 64), *flags)


def finetune(args: argparse.Namespace) -> Iterator[Figure]:
    yield finetune_figure(args, "smollm2-135m", "cpu", "f32", length=128, steps=5)


SUITES: dict[str, Suite] = {
    f"cpu-{suite.__name__}": suite for suite in (models, arrays, numerics, networks, drafts, server, finetune)
}
