"""Starts `ferrofuse serve` on the loopback and times it under load. Flags not listed here go to the server."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import statistics
import subprocess
import time
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

# Lower ids are bytes and special tokens. They draw replies of the same, which have no chunk for each token.
WORDS = range(1000, 2000)
TIMEOUT_S = 600


@dataclass
class Server:
    url: str
    pid: int

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        address = urllib.parse.urlsplit(self.url)
        return await asyncio.open_connection(address.hostname, address.port)

    @staticmethod
    def request(path: str, body: bytes | None) -> bytes:
        # In HTTP/1.0 a body comes as it is, and ends with the connection.
        head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.0\r\nContent-Length: {len(body or b'')}\r\n\r\n"
        return head.encode() + (body or b"")

    async def send(self, path: str, body: bytes | None) -> tuple[int, asyncio.StreamReader, asyncio.StreamWriter]:
        """The status of a response, and the connection with its body still to be read."""
        reader, writer = await self.connect()
        writer.write(self.request(path, body))
        return int((await reader.readuntil(b"\r\n\r\n")).split()[1]), reader, writer


@contextlib.contextmanager
def serve(binary: str, model: str, flags: list[str]) -> Iterator[Server]:
    """A server on a free port, which must end well on SIGTERM."""
    command = [binary, "serve", model, "--host", "127.0.0.1", "--port", "0", "--json", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env={"FERROFUSE_LOG": "warn", **os.environ}) as process:
        try:
            line = process.stdout.readline() if process.stdout else b""
            if not line:
                raise SystemExit("the server did not start")
            yield Server(json.loads(line)["url"], process.pid)
            process.terminate()
            assert process.wait(60) == 0, "the server ended with an error"
        finally:
            process.kill()


@dataclass
class Reply:
    start: float
    arrivals: list[float] = field(default_factory=list)
    usage: dict[str, Any] = field(default_factory=dict)

    def first_token_ms(self) -> float:
        return (self.arrivals[0] - self.start) * 1e3


async def complete(server: Server, prompt: list[int], tokens: int) -> Reply:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    reply = Reply(time.perf_counter())
    status, reader, writer = await server.send("/v1/completions", json.dumps(body).encode())
    assert status == 200, await reader.read()
    async for line in reader:
        if b'"text"' in line:
            reply.arrivals.append(time.perf_counter())
        elif line.startswith(b"data: {"):
            event = json.loads(line[6:])
            assert "usage" in event, event
            reply.usage = event["usage"]
    writer.close()
    assert reply.usage["completion_tokens"] == tokens
    return reply


def fresh_prompt(tokens: int) -> list[int]:
    return random.choices(WORDS, k=tokens)


def percentiles(times_ms: list[float]) -> dict[str, float]:
    ordered = sorted(times_ms)
    return {"median": round(statistics.median(ordered), 2), "p99": round(ordered[len(ordered) * 99 // 100], 2)}


async def load(server: Server, args: argparse.Namespace, clients: int) -> None:
    async def client(rounds: int) -> list[Reply]:
        return [await complete(server, fresh_prompt(args.prompt_tokens), args.new_tokens) for _ in range(rounds)]

    await asyncio.gather(*(client(args.warm_ups) for _ in range(clients)))
    start = time.perf_counter()
    replies = list(chain(*await asyncio.gather(*(client(args.rounds) for _ in range(clients)))))
    rate = len(replies) * args.new_tokens / (time.perf_counter() - start)
    decode = (args.new_tokens - 1) / statistics.median(r.arrivals[-1] - r.arrivals[0] for r in replies)
    gaps = [(later - earlier) * 1e3 for reply in replies for earlier, later in pairwise(reply.arrivals)]
    report = {
        "clients": clients,
        "output_tok_s": round(rate, 1),
        "decode_tok_s_each": round(decode, 1),
        "first_token_ms": percentiles([reply.first_token_ms() for reply in replies]),
        "inter_token_ms": percentiles(gaps),
    }
    print(json.dumps(report), flush=True)


async def second_turn(server: Server, args: argparse.Namespace) -> None:
    """The second prompt has the first in front, and then other tokens than the reply's."""
    cold, warm = [], []
    for _ in range(args.warm_ups + args.rounds):
        prompt = fresh_prompt(args.second_turn)
        cold.append((await complete(server, prompt, 1)).first_token_ms())
        warm.append((await complete(server, prompt + fresh_prompt(50), 1)).first_token_ms())
    first, second = (statistics.median(times[args.warm_ups :]) for times in (cold, warm))
    print(
        json.dumps(
            {"prompt_tokens": args.second_turn, "first_turn_ms": round(first, 1), "next_turn_ms": round(second, 1)}
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 8], help="one measurement for each count")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=2, help="the timed requests of each client")
    parser.add_argument("--warm-ups", type=int, default=1, help="the requests before those")
    parser.add_argument("--second-turn", type=int, metavar="TOKENS", help="also time the turn after such a prompt")
    args, flags = parser.parse_known_args()
    with serve(args.binary, args.model, flags) as server:
        for clients in args.clients:
            asyncio.run(asyncio.wait_for(load(server, args, clients), TIMEOUT_S))
        if args.second_turn:
            asyncio.run(asyncio.wait_for(second_turn(server, args), TIMEOUT_S))


if __name__ == "__main__":
    main()
