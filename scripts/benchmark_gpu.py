"""The suites of benchmark.py that need an NVIDIA GPU. All weights are random, at the shapes of published models."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.image import imsave

from benchmark_common import (
    ARRAY_WORK,
    RATES,
    ROOT,
    Suite,
    executable,
    finetune_figure,
    first_device,
    network_figures,
    output_of,
    run,
    server_figures,
    shape_folder,
)
from benchmark_report import Figure

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@contextmanager
def gguf_file(shape: str, recipe: str = "Q4_K_M", *flags: object) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        output_of("make_gguf.py", shape, recipe, file, *flags)
        yield file


def bench(args: argparse.Namespace, model: Path, prompt: int, new: int, *flags: object, device: str = "cuda") -> Any:
    weights = ["--random-weights"] if model.is_dir() else []
    sizes = ["--prompt-tokens", prompt, "--new-tokens", new]
    return run(executable(args), "bench", model, "--device", device, "--json", *weights, *sizes, *flags)


def decode_rate(args: argparse.Namespace, model: Path, *flags: object) -> float:
    return float(bench(args, model, 128, 128, *flags)["decode_tok_s"])


def rates(args: argparse.Namespace, model: Path, *flags: object) -> dict[str, float]:
    prefill = bench(args, model, 2048, 4, *flags)["prefill_tok_s"]
    return {"prefill": prefill, "decode": decode_rate(args, model, *flags)}


def rate_figures(name: str, measured: dict[str, float]) -> Iterator[Figure]:
    return (Figure(f"{name}, {phase}", "tokens/s", rate) for phase, rate in measured.items())


def report_figures(name: str, report: dict[str, float]) -> Iterator[Figure]:
    return rate_figures(name, {phase: report[key] for phase, key in RATES.items()})


def gguf(args: argparse.Namespace) -> Iterator[Figure]:
    """llama.cpp's rates were recorded on an H100, and say nothing of another card."""
    recorded = json.loads((ROOT / "docs" / "benchmarks" / "peers" / "llama-cpp-h100.json").read_text())
    on_h100 = "H100" in first_device(args, "cuda")
    for shape, theirs in recorded.items():
        with gguf_file(shape) as file:
            measured = {
                f"decode, batch {batch}": decode_rate(args, file, "--batch", batch, "--runs", 3 if batch == 1 else 1)
                for batch in (1, 4, 16, 64)
            }
            measured["prefill"] = bench(args, file, 2048, 4)["prefill_tok_s"]
        for phase, rate in measured.items():
            peer, peer_rate = ("llama.cpp", theirs[phase]) if on_h100 else (None, None)
            yield Figure(f"{shape} Q4_K_M {phase}", "tokens/s", rate, peer, peer_rate)


def formats(args: argparse.Namespace) -> Iterator[Figure]:
    for recipe in ("UD-Q4_K_M", "UD-Q2_K_XL"):
        with gguf_file("qwen3.6-27b", recipe) as file:
            yield Figure(f"qwen3.6-27b with the types of {recipe}, decode", "tokens/s", decode_rate(args, file))
    with shape_folder("llama-3.1-8b", quantization_config=FP8) as folder:
        yield Figure("llama-3.1-8b in FP8, decode", "tokens/s", decode_rate(args, folder))
    for shape in ("gemma-4-26b-a4b", "gpt-oss-20b", "glm-4.7-flash", "inkling-2-mini"):
        with shape_folder(shape) as folder:
            yield from rate_figures(f"{shape} with `--bits 4`", rates(args, folder, "--bits", 4))


def bf16(args: argparse.Namespace) -> Iterator[Figure]:
    llamas = ("smollm2-135m", "llama-3.2-1b", "llama-3.1-8b")
    for shape in (*llamas, "qwen3.5-0.8b", "qwen3.5-9b", "qwen3-30b-a3b", "qwen3.5-35b-a3b"):
        with shape_folder(shape) as folder:
            yield from rate_figures(shape, rates(args, folder))


def vulkan(args: argparse.Namespace) -> Iterator[Figure]:
    for shape in ("llama-3.1-8b", "qwen3-30b-a3b"):
        with gguf_file(shape) as file:
            yield from report_figures(f"{shape} Q4_K_M", bench(args, file, 512, 32, device="wgpu"))


def image_figure(args: argparse.Namespace) -> Figure:
    with shape_folder("qwen3.5-9b") as folder:
        image = folder / "noise.png"
        imsave(image, np.random.default_rng(0).random((1024, 1024, 3)))
        text, both = (
            bench(args, folder, 128, 4, "--bits", 4, *flags)["first_token_ms"] for flags in ((), ("--image", image))
        )
    return Figure("qwen3.5-9b with `--bits 4`, what a PNG of 1,024 × 1,024 adds to the first token", "ms", both - text)


def engine(args: argparse.Namespace) -> Iterator[Figure]:
    with gguf_file("llama-3.1-8b") as file:
        for name, flags in (("", ()), (" with `--cache-type q8`", ("--cache-type", "q8"))):
            report = bench(args, file, 32768, 128, "--runs", 1, *flags)
            yield from report_figures(f"llama-3.1-8b Q4_K_M at 32,768 tokens{name}", report)
    with gguf_file("qwen3.5-35b-a3b") as file:
        yield from rate_figures(
            "qwen3.5-35b-a3b Q4_K_M with `--gpu-memory 12G`", rates(args, file, "--gpu-memory", "12G")
        )
    with gguf_file("qwen3.6-27b", "Q4_K_M", "--draft-head") as file:
        plain = bench(args, file, 128, 128)["step_ms"]
        drafting = bench(args, file, 128, 128, "--draft", "mtp", "--draft-depth", 3)["step_ms"]
        yield Figure(
            "qwen3.6-27b Q4_K_M, three drafts of its head and their verification", "plain steps", drafting / plain
        )
    yield image_figure(args)


def models(args: argparse.Namespace) -> Iterator[Figure]:
    for shape in ("smollm2-135m", "llama-3.2-1b", "llama-3.1-8b"):
        with shape_folder(shape) as folder:
            ours = rates(args, folder, "--runs", 9)
        peer = run("torch_llama.py", shape)
        for phase, key in RATES.items():
            yield Figure(f"{shape} {phase}", "tokens/s", ours[phase], "tuned PyTorch", peer[key])


def kernels(args: argparse.Namespace) -> Iterator[Figure]:
    peers = run("torch_kernels.py")
    for part, unit in (("bandwidth", "TB/s"), ("attention", "µs")):
        for key, ours in run(executable(args, "arrays"), part, device="cuda").items():
            yield Figure(ARRAY_WORK[key], unit, ours, *peers[key])


def networks(args: argparse.Namespace) -> Iterator[Figure]:
    return network_figures(args, "--cuda")


def server(args: argparse.Namespace) -> Iterator[Figure]:
    flags = ("--device", "cuda", "--random-weights", "--context", 4096, "--max-sequences", 256)
    loads = [("llama-3.1-8b", (256, 128, 128)), ("llama-3.1-8b", (64, 1024, 128)), ("qwen3.5-9b", (128, 1024, 128))]
    for shape, load in loads:
        with shape_folder(shape) as folder:
            yield from server_figures(args, shape, folder, load, *flags)


def finetune(args: argparse.Namespace) -> Iterator[Figure]:
    yield finetune_figure(args, "llama-3.2-1b", "cuda", "bf16", length=512, steps=15)


SUITES: dict[str, Suite] = {
    f"gpu-{suite.__name__}": suite
    for suite in (gguf, formats, bf16, vulkan, engine, models, kernels, networks, server, finetune)
}
