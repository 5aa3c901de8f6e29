"""Sends a tiny model's server mixed requests, a tenth malformed and a tenth dropped, and checks that nothing leaks."""

import argparse
import asyncio
import json
import random
import subprocess
from pathlib import Path
from typing import Any

from load_test import TIMEOUT_S, Server, serve

TINY = Path(__file__).parent.parent / "crates/ferrofuse-lm/tests/fixtures/chat"
CHAT = "/v1/chat/completions"
CLIENTS = 12
PARTS = 4
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "additionalProperties": False}
OPTIONS: list[dict[str, Any]] = [
    {},
    {"stream": True},
    {"temperature": 0.8, "top_p": 0.9, "n": 2},
    {"logprobs": True, "top_logprobs": 3, "stream": True},
    {"frequency_penalty": 0.5, "stop": ["e"]},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}},
]
MALFORMED = [b"", b"{", b"[]", b"\xff", b"[" * 999, b'{"messages": 3}', b'{"messages": [{}]}', b'{"n": -1}']


def question(options: dict[str, Any]) -> bytes:
    # The words are few, since the tokenizer's cache grows with new ones until it holds ten thousand.
    text = "the other thing " * random.randrange(30) + " ".join(random.choices("0123456789", k=8))
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": random.randint(1, 40)}
    return json.dumps(body | options).encode()


async def request(server: Server, index: int) -> None:
    if index % 10 == 0:
        status, reader, writer = await server.send(CHAT, random.choice(MALFORMED))
        assert status == 400 and json.loads(await reader.read())["error"]["message"]
    elif index % 10 == 1:
        status, reader, writer = await server.send(
            CHAT, question({"stream": True, "max_tokens": 800, "ignore_eos": True})
        )
        assert status == 200 and all([await reader.readline() for _ in range(random.randint(1, 10))])
    else:
        status, reader, writer = await server.send(CHAT, question(random.choice(OPTIONS)))
        body = await reader.read()
        assert status == 200 and (b'"finish_reason":"stop"' in body or b'"finish_reason":"length"' in body), body
    writer.close()


async def idle_metrics(server: Server) -> dict[str, str]:
    for _ in range(100):
        _, reader, writer = await server.send("/metrics", None)
        metrics = dict(line.split() for line in (await reader.read()).decode().splitlines() if line[0] != "#")
        writer.close()
        if metrics["ferrofuse_cache_pages_in_use"] == metrics["ferrofuse_requests_waiting"] == "0":
            return metrics
        await asyncio.sleep(0.1)
    raise SystemExit(f"the server does not come to rest: {metrics}")


def resident_mib(server: Server) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.pid)])) / 1024


async def soak(server: Server, requests: int) -> None:
    async def client(first: int) -> None:
        for index in range(first, requests // PARTS, CLIENTS):
            await request(server, index)

    resident = []
    for _ in range(PARTS):
        await asyncio.gather(*map(client, range(CLIENTS)))
        metrics = await idle_metrics(server)
        resident.append(resident_mib(server))
    print("resident MiB after each quarter:", ", ".join(f"{size:.1f}" for size in resident))
    print(f"no page in use, after {metrics['ferrofuse_preemptions_total']} preemptions")
    assert resident[-1] < 1.1 * resident[1], "memory still grows in the second half"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    random.seed(0)
    with serve(args.binary, str(TINY), ["--cache-memory", "96K"]) as server:
        asyncio.run(asyncio.wait_for(soak(server, args.requests), TIMEOUT_S))


if __name__ == "__main__":
    main()
