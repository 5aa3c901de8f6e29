"""Checks `--parallel` under Open MPI on one machine. Further flags, such as --device, are passed on to ferrofuse.

families    every tiny model's logits against transformers' (a quantised one's against its single run) in 2 and 4 ranks
serve       a model's greedy replies from two ranks against one server's, under load, and each rank's memory
train       the losses and the speed of two ranks with a core each, against one core with the doubled batch
namespaces  logits across two network namespaces, and how soon all ranks end if one is killed or the link is cut (as root)
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

FIXTURES = Path(__file__).resolve().parent.parent / "crates/ferrofuse-lm/tests/fixtures"
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --mca mpi_yield_when_idle 1 --mca pml ob1"
LOOPBACK = "--mca btl self,vader --mca btl_vader_single_copy_mechanism none --mca oob_tcp_if_include lo"
TOLERANCE = 1e-4
TIMEOUT = 5
"""The seconds for which a rank in a namespace may be silent."""


class Checks:
    def __init__(self, args: argparse.Namespace, flags: list[str], scratch: Path) -> None:
        self.binary, self.model, self.only = os.path.abspath(args.binary), args.model, args.only
        self.flags, self.scratch, self.has_failed = flags, scratch, False

    def report(self, holds: bool, text: str) -> None:
        print("ok    " if holds else "FAILED", text, flush=True)
        self.has_failed |= not holds

    def command(self, *arguments: object) -> list[str]:
        return [self.binary, *map(str, arguments), *self.flags]

    def logits(self, folder: Path, launcher: list[str], *flags: str) -> np.ndarray:
        tokens = read_tensor(folder / "expected.safetensors", "tokens", np.uint32)
        model = folder / "model.gguf" if (folder / "model.gguf").exists() else folder
        out, passes = self.scratch / "logits.npy", f"3,{max(len(tokens) - 10, 1)}"
        command = self.command("logits", model, "--dtype", "f32", "--passes", passes, "--out", out, *flags)
        run([*launcher, *command, "--tokens", ",".join(map(str, tokens))])
        return np.load(out).ravel()

    def families(self) -> None:
        for reference in sorted(FIXTURES.glob("**/expected.safetensors")):
            folder, name = reference.parent, str(reference.parent.relative_to(FIXTURES))
            has_model = (folder / "config.json").exists() or (folder / "model.gguf").exists()
            # These hold the results of an encoder, of a draft head, and of prompts with images.
            has_other_results = name.endswith(("bert", "-mtp", "-vision"))
            if not has_model or has_other_results or (self.only and name not in self.only):
                continue
            is_packed = any(word in name for word in ("quantized", "mlx", "mxfp4", "packed", "/"))
            expected = self.logits(folder, []) if is_packed else read_tensor(reference, "logits", np.float32)
            outcomes, holds = [], True
            for mode, ranks in [(mode, ranks) for mode in ("tensor", "pipeline") for ranks in (2, 4)]:
                try:
                    error = relative_error(self.logits(folder, local(ranks), "--parallel", mode), expected)
                    outcomes.append(f"{mode} {ranks}: {error:.0e}")
                    holds &= error < TOLERANCE
                except RuntimeError as failure:
                    is_refused = "cannot be split" in str(failure)
                    outcomes.append(f"{mode} {ranks}: {'refused' if is_refused else failure}")
                    holds &= is_refused
            self.report(holds, f"{name}: {', '.join(outcomes)}")

    def replies(self, launcher: list[str], *flags: str) -> list[str]:
        command = self.command("serve", self.model, "--dtype", "f32", "--context", 1024, "--port", 0, "--json", *flags)
        with subprocess.Popen([*launcher, *command], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout is not None
                url = json.loads(server.stdout.readline())["url"] + "/chat/completions"

                def ask(topic: str) -> str:
                    body = {"messages": [{"role": "user", "content": f"Tell me about {topic}."}], "temperature": 0}
                    data = json.dumps(body | {"max_tokens": 24}).encode()
                    request = urllib.request.Request(url, data, {"content-type": "application/json"})
                    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                        return json.load(response)["choices"][0]["message"]["content"]

                topics = ["fjords", "the moon", "bread", "chess", "how rain forms", "Rome", "bees", "prime numbers"]
                with ThreadPoolExecutor(len(topics)) as clients:
                    return list(clients.map(ask, topics))
            finally:
                server.terminate()

    def serve(self) -> None:
        expected = self.replies([])
        bench = self.command("bench", self.model, "--prompt-tokens", 4, "--new-tokens", 2, "--runs", 1, "--json")
        whole = json.loads(run(bench))["weight_bytes"]
        for mode in ("tensor", "pipeline"):
            replies = self.replies(local(2), "--parallel", mode)
            same = sum(reply == other for reply, other in zip(replies, expected, strict=True))
            self.report(same == len(expected), f"{mode}: {same} of {len(expected)} replies are the single server's")
            ranks = json.loads(run([*local(2), *bench, "--parallel", mode]))["ranks"]
            weights, peaks = ([rank[field] / whole for rank in ranks] for field in ("weight_bytes", "peak_bytes"))
            shares = ", ".join(
                f"{weight:.3f} ({peak:.3f} at the peak)" for weight, peak in zip(weights, peaks, strict=True)
            )
            self.report(max(weights) < 0.6, f"{mode}: the ranks hold {shares} of the weights")

    def train(self) -> None:
        data, rng = self.scratch / "data.jsonl", np.random.default_rng(0)
        data.write_text("".join(json.dumps({"input_ids": rng.integers(3, 999, 65).tolist()}) + "\n" for _ in range(64)))

        def finetune(launcher: list[str], batch: int, *flags: str) -> tuple[float, np.ndarray]:
            out = self.scratch / f"run-{batch}"
            settings = ["--dtype", "f32", "--threads", 1, "--held-out", 0, "--steps", 6, "--batch", batch, "--json"]
            command = self.command("finetune", self.model, "--data", data, "--out", out, *settings, *flags)
            rate = json.loads(run([*launcher, *command]))["median_tokens_per_s"]
            history = read_header(out / "training_state.safetensors")[0]["__metadata__"]["history"]
            return rate, np.array(json.loads(history)["losses"])

        (alone, expected), (together, losses) = finetune([], 4), finetune(local(2), 2, "--parallel", "data")
        error = np.abs(losses - expected).max()
        self.report(error < TOLERANCE, f"the losses differ by at most {error:.1e}")
        rates = f"{together:.0f} against {alone:.0f} tokens/s"
        self.report(together >= 1.7 * alone, f"two ranks train {together / alone:.2f} times as fast: {rates}")

    def namespaces(self) -> None:
        folder = FIXTURES / "qwen3.5-moe"
        expected = read_tensor(folder / "expected.safetensors", "logits", np.float32)
        with two_machines(self.scratch) as (launcher, names):
            for mode in ("tensor", "pipeline"):
                error = relative_error(self.logits(folder, launcher, "--parallel", mode), expected)
                self.report(error < TOLERANCE, f"{mode}: the relative error of the logits is {error:.0e}")

            def ranks(name: str) -> list[int]:
                pids = map(int, run(["ip", "netns", "pids", name]).split())
                return [pid for pid in pids if is_running(pid, self.binary)]

            faults = {
                "rank 1 is killed": lambda: os.kill(ranks(names[1])[0], signal.SIGKILL),
                "the link is cut": lambda: run(["ip", "-n", names[1], "link", "set", "link0", "down"]),
            }
            bench = self.command("bench", folder, "--prompt-tokens", 8, "--runs", 10**9, "--parallel", "tensor")
            for fault, cause in faults.items():
                with open(self.scratch / "errors", "w+") as errors:
                    job = subprocess.Popen([*launcher, *bench], stdin=subprocess.DEVNULL, stderr=errors)
                    while job.poll() is None and not all(map(ranks, names)):
                        time.sleep(0.1)
                    time.sleep(2 * TIMEOUT)
                    was_running, start = job.poll() is None, time.monotonic()
                    cause()
                    while any(map(ranks, names)) and time.monotonic() - start < 60:
                        time.sleep(0.1)
                    seconds = time.monotonic() - start
                    try:
                        status = f"mpirun ended with {job.wait(30)} after {time.monotonic() - start:.1f} s"
                    except subprocess.TimeoutExpired:
                        status = "mpirun still waits for its daemon"
                        job.kill()
                    errors.seek(0)
                    messages = [line.strip() for line in errors if line.startswith("error: ")]
                text = f"{fault}: all ranks ended in {seconds:.1f} s, and {status} {messages}"
                self.report(was_running and seconds < TIMEOUT + 4, text)


@contextmanager
def two_machines(scratch: Path) -> Iterator[tuple[list[str], list[str]]]:
    """A launcher for two new network namespaces that a virtual cable joins, and their names."""
    names = [f"ferrofuse-{os.getpid()}-{side}" for side in "ab"]
    try:
        for name in names:
            run(["ip", "netns", "add", name])
        run(f"ip -n {names[0]} link add link0 type veth peer name link0 netns {names[1]}".split())
        for number, name in enumerate(names, 1):
            for step in (f"address add 10.0.0.{number}/24 dev link0", "link set link0 up", "link set lo up"):
                run(["ip", "-n", name, *step.split()])
        # In place of ssh. Its first argument is the host.
        agent = scratch / "agent"
        agent.write_text(f'#!/bin/sh\nshift\nexec ip netns exec {names[1]} unshare --uts sh -c "hostname second; $*"\n')
        agent.chmod(0o755)
        options = "--mca btl self,tcp --mca btl_tcp_if_include link0 --mca oob_tcp_if_include link0 --bind-to none"
        hosts = f"-H 10.0.0.1,10.0.0.2 -n 2 -x FERROFUSE_TIMEOUT={TIMEOUT}"
        launcher = [*MPIRUN.split(), "--mca", "plm_rsh_agent", str(agent), *options.split(), *hosts.split()]
        yield ["ip", "netns", "exec", names[0], *launcher], names
    finally:
        for name in names:
            for pid in subprocess.run(["ip", "netns", "pids", name], capture_output=True, check=False).stdout.split():
                os.kill(int(pid), signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, check=False)


def is_running(pid: int, binary: str) -> bool:
    try:
        return os.path.samefile(f"/proc/{pid}/exe", binary)
    except OSError:
        return False


def local(ranks: int) -> list[str]:
    return [*MPIRUN.split(), *LOOPBACK.split(), "--bind-to", "none", "-n", str(ranks)]


def run(command: list[str]) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=3600, check=False)
    if done.returncode != 0:
        raise RuntimeError(done.stderr)
    return done.stdout


def read_header(path: Path) -> tuple[dict[str, Any], bytes]:
    """The header of a safetensors file, and the bytes after it."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def read_tensor(path: Path, name: str, dtype: type) -> np.ndarray:
    header, data = read_header(path)
    return np.frombuffer(data[slice(*header[name]["data_offsets"])], dtype)


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("binary")
    parser.add_argument("check", choices=["families", "serve", "train", "namespaces"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for serve and train")
    parser.add_argument("--only", nargs="+", help="for families, the names of some fixtures")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(args, flags, Path(scratch))
        getattr(checks, args.check)()
    sys.exit(checks.has_failed)


if __name__ == "__main__":
    main()
