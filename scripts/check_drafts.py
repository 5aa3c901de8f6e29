"""Checks that drafts change no reply of a server in f32, alone and under the soak test's mixed load.

The models are tiny ones of each kind, with random weights. Flags not listed here go to the server.
"""

import argparse
import asyncio
import json
import random
import shutil
import tempfile
from pathlib import Path

from load_test import TIMEOUT_S, Server, serve
from soak_server import COMPLETIONS, FIXTURES, GENERATING, Body, idle_metrics, post, request

# Dense, windowed, with experts, and a hybrid with a head.
MODELS = ["llama", "mistral", "qwen3-moe", "qwen3.5-mtp"]
VOCABULARY = 288
# Few letters, so that a reply repeats itself in part and any guess may be right.
BIAS = {str(token): 30 for token in [68, 69, 70]}
SETTINGS: list[Body] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 0, "presence_penalty": 0.1, "frequency_penalty": 0.02},
    {"temperature": 1, "repeat_penalty": 1.2, "repeat_last_n": 16},
]


def write_model(name: str, folder: Path) -> list[str]:
    """Gives a fixture the chat model's tokenizer, and returns the flags that it then needs."""
    shutil.copytree(FIXTURES / "chat", folder, ignore=shutil.ignore_patterns("model*"))
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    if config.get("text_config", config)["vocab_size"] >= VOCABULARY:
        return []
    config.get("text_config", config).update(vocab_size=VOCABULARY)
    (folder / "config.json").write_text(json.dumps(config))
    return ["--random-weights"]


async def probe(server: Server, seed: int) -> str:
    prompt = random.Random(seed).choices(range(60, 90), k=5 + 13 * seed % 100)
    body = {"prompt": prompt, "max_tokens": 60, "seed": seed, "logit_bias": BIAS} | SETTINGS[seed % len(SETTINGS)]
    status, reply = await post(server, COMPLETIONS, json.dumps(body).encode())
    assert status == 200, reply
    return str(json.loads(reply)["choices"][0]["text"])


async def alone(server: Server, probes: int) -> list[str]:
    return [await probe(server, seed) for seed in range(probes)]


async def under_load(server: Server, probes: int) -> list[str]:
    """Larger crowds than these would leave no step for drafts."""

    async def beside(seed: int) -> str:
        async def client(first: int) -> None:
            for index in range(first, first + 3):
                await request(server, random.choice(GENERATING), index)

        clients = [asyncio.create_task(client(random.randrange(10))) for _ in range(1 + seed % 4)]
        reply = await probe(server, seed)
        await asyncio.gather(*clients)
        return reply

    return [await beside(seed) for seed in range(probes)]


async def check(server: Server, expected: list[str]) -> str:
    counts, before = [], (0, 0)
    for run in [alone, under_load]:
        assert await run(server, len(expected)) == expected, f"a reply differs {run.__name__}"
        metrics = await idle_metrics(server)
        accepted, drafted = (int(metrics[f"ferrofuse_{kind}_tokens_total"]) for kind in ["accepted", "drafted"])
        assert accepted > before[0], f"no draft was accepted {run.__name__}"
        counts.append(f"{run.__name__} {accepted - before[0]} of {drafted - before[1]}")
        before = (accepted, drafted)
    return ", ".join(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("binary")
    parser.add_argument("--models", nargs="+", default=MODELS, help="names of the tests' fixtures")
    parser.add_argument("--probes", type=int, default=24, help="the replies that are compared")
    args, flags = parser.parse_known_args()
    flags += ["--dtype", "f32", "--context", "2048", "--max-sequences", "4", "--cache-memory", "2M", "--draft"]
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            model = Path(folder) / name
            own = write_model(name, model) + flags
            with serve(args.binary, str(model), [*own, "none"]) as server:
                expected = asyncio.run(asyncio.wait_for(alone(server, args.probes), TIMEOUT_S))
            for draft in ["lookup", str(FIXTURES / "chat"), *(["mtp"] if name.endswith("mtp") else [])]:
                with serve(args.binary, str(model), [*own, draft]) as server:
                    counts = asyncio.run(asyncio.wait_for(check(server, expected), TIMEOUT_S))
                print(f"{name} with {Path(draft).name}: the same replies; accepted {counts}", flush=True)


if __name__ == "__main__":
    main()
