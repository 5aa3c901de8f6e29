"""Runs ferrofuse beside its peers, and writes the tables and the chart of docs/benchmarks.md.

Each suite's figures are kept in docs/benchmarks/SUITE.json with their machine and commit, so suites can run on different
machines. With no suite, only the tables and the chart are written again.
"""

import argparse
from pathlib import Path

import benchmark_cpu
import benchmark_gpu
from benchmark_common import CARGO_TARGETS, ROOT, first_device, output_of
from benchmark_report import Results, write_report

SUITES = benchmark_gpu.SUITES | benchmark_cpu.SUITES


def machine(args: argparse.Namespace, suite: str) -> str:
    if suite in benchmark_gpu.SUITES:
        return first_device(args, "cuda")
    import cpuinfo

    processor = cpuinfo.get_cpu_info()["brand_raw"]
    return f"{processor} ({first_device(args, 'cpu')})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--gguf", nargs="+", type=Path, help="for cpu-models: GGUF files, SmolLM2's BF16 first")
    parser.add_argument("--threads", type=int, default=2, help="for language models on the CPU")
    parser.add_argument("--rounds", type=int, default=3, help="of turns with the peer, on the CPU")
    for name in CARGO_TARGETS:
        parser.add_argument(f"--{name}", metavar="PATH", help="this executable, built; by default cargo builds it")
    parser.add_argument("--commit", help="what those were built from; by default HEAD")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    if "cpu-models" in args.suites and not args.gguf:
        parser.error("cpu-models needs --gguf")

    folder = ROOT / "docs" / "benchmarks"
    for suite in args.suites:
        commit = args.commit or output_of("git", "-C", ROOT, "rev-parse", "--short", "HEAD")
        results = Results(machine(args, suite), commit, [])
        for figure in SUITES[suite](args):
            print(figure, flush=True)
            results.figures.append(figure)
        results.save(folder / f"{suite}.json")
    write_report(folder, folder.with_suffix(".md"))


if __name__ == "__main__":
    main()
