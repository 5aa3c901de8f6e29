"""Sends a tiny model's server mixed requests on every route, some malformed or dropped, and checks that nothing leaks."""

import argparse
import asyncio
import json
import random
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from load_test import TIMEOUT_S, Server, serve

FIXTURES = Path(__file__).parent.parent / "crates/ferrofuse-lm/tests/fixtures"
CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
# How many clients send at once, in turn. Few and many give the engine passes of different kinds to compile.
CROWDS = [1, 3, 12, 12, 12, 12]
PARTS = 4
GROWTH = 0.05
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "additionalProperties": False}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
STREAM = {"stream": True}
ENDLESS = STREAM | {"max_tokens": 500, "ignore_eos": True}
MALFORMED = [b"", b"{", b"[]", b"\xff", b"[" * 999, b'{"messages": 3}', b'{"messages": [{}], "input": [{}]}', b"{}"]
# Stored responses take memory up to a bound, which the first requests reach by these.
STORE_MIB = 64
STORE_FILLERS = 700
FILLER = {"metadata": {"padding": "x" * 100_000}}

Body = dict[str, Any]
# A path, what makes a request for it, and the words of which a complete response has one.
Route = tuple[str, Callable[[], Body], list[bytes]]


def text() -> str:
    # The words are few, since the tokenizer's cache grows with new ones until it holds ten thousand.
    return "the other thing " * random.randrange(30) + " ".join(random.choices("0123456789", k=8))


def messages() -> Body:
    return {"messages": [{"role": "user", "content": text()}]}


def limited(body: Body, *options: Body) -> Body:
    return body | {"max_tokens": random.randint(1, 40)} | random.choice([{}, STREAM, *options])


def chat() -> Body:
    sampled, scored = {"temperature": 0.8, "top_p": 0.9, "n": 2}, STREAM | {"logprobs": True, "top_logprobs": 3}
    penalised = {"frequency_penalty": 0.5, "repeat_last_n": random.choice([-1, 8]), "stop": ["e"]}
    return limited(messages(), sampled, scored, penalised, {"response_format": FORMAT})


def completion() -> Body:
    return limited({"prompt": text()}, {"echo": True, "logprobs": 2}, {"echo": True, "logprobs": 0, "max_tokens": 0})


def response() -> Body:
    tools = {"tools": [{"type": "custom", "name": "note"}, {"type": "web_search"}], "tool_choice": "required"}
    return limited({"input": text()}, {"store": False}, FILLER, {"text": {"format": FORMAT}}, STREAM | tools)


def message() -> Body:
    tools = {"tools": [{"name": "note", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
    return limited(messages(), {"stop_sequences": ["e"]}, {"output_config": {"format": FORMAT}}, STREAM | tools)


def embeddings() -> Body:
    texts = [text() for _ in range(random.randint(1, 5))]
    return {"input": texts, "encoding_format": random.choice(["float", "base64"]), "dimensions": random.randint(1, 20)}


FINISHED = [b'"finish_reason":"stop"', b'"finish_reason":"length"']
GENERATING: list[Route] = [
    (CHAT, chat, FINISHED),
    (COMPLETIONS, completion, FINISHED),
    (RESPONSES, response, [b'"total_tokens"']),
    (MESSAGES, message, [b'"stop_reason":"']),
]
OTHERS: list[Route] = [
    ("/v1/embeddings", embeddings, [b'"embedding"']),
    (f"{MESSAGES}/count_tokens", messages, [b'"input_tokens"']),
    ("/tokenize", lambda: {"prompt": text()}, [b'"count"']),
    ("/detokenize", lambda: {"tokens": random.choices(range(200), k=50)}, [b'"prompt"']),
]


async def post(server: Server, path: str, body: bytes | None) -> tuple[int, bytes]:
    status, reader, writer = await server.send(path, body)
    reply = await reader.read()
    writer.close()
    return status, reply


async def drop(server: Server, route: Route) -> None:
    """Leaves within a stream, or at some point of sending a request or waiting for its response."""
    path, make, signs = route
    if route in GENERATING and random.random() < 0.7:
        source = {key: value for key, value in make().items() if key in ["messages", "prompt", "input"]}
        status, reader, writer = await server.send(path, json.dumps(source | ENDLESS).encode())
        lines = [await reader.readline() for _ in range(random.randint(1, 10))]
        # A reply of special tokens alone has so few events that it may be over.
        is_whole = any(sign in line for sign in signs for line in lines)
        assert status == 200 and (all(lines) or is_whole), (path, source, lines)
    else:
        request = server.request(path, json.dumps(make()).encode())
        reader, writer = await server.connect()
        writer.write(request[: random.choice([len(request), len(request) - 5])])
        await asyncio.sleep(random.random() / 100)
    writer.close()


async def request(server: Server, route: Route, index: int) -> None:
    path, make, signs = route
    if index % 10 == 0:
        status, reply = await post(server, path, random.choice(MALFORMED))
        assert status == 400 and json.loads(reply)["error"]["message"], (path, reply)
    elif index % 10 == 1:
        await drop(server, route)
    else:
        status, reply = await post(server, path, json.dumps(make()).encode())
        assert status == 200 and any(sign in reply for sign in signs), (path, reply[:1000])
        if path == RESPONSES and reply.startswith(b"{") and (earlier := json.loads(reply))["store"]:
            following = {"input": "more", "previous_response_id": earlier["id"], "max_output_tokens": 3}
            status, reply = await post(server, path, json.dumps(following).encode())
            assert status == 200, (earlier["output"], reply)


async def idle_metrics(server: Server) -> dict[str, str]:
    for _ in range(100):
        _, reply = await post(server, "/metrics", None)
        metrics = dict(line.split() for line in reply.decode().splitlines() if line[0] != "#")
        if metrics["ferrofuse_cache_pages_in_use"] == metrics["ferrofuse_requests_waiting"] == "0":
            return metrics
        await asyncio.sleep(0.1)
    raise SystemExit(f"the server does not come to rest: {metrics}")


def resident_mib(server: Server) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.pid)])) / 1024


async def soak(server: Server, requests: int) -> None:
    async def client(first: int, crowd: int) -> None:
        for index in range(first, requests // PARTS // len(CROWDS), crowd):
            await request(server, random.choice(2 * GENERATING + OTHERS), index)

    for _ in range(STORE_FILLERS):
        await post(server, RESPONSES, json.dumps(FILLER | {"input": "a", "max_output_tokens": 1}).encode())
    resident = []
    for _ in range(PARTS):
        for crowd in CROWDS:
            await asyncio.gather(*(client(first, crowd) for first in range(crowd)))
        metrics = await idle_metrics(server)
        resident.append(resident_mib(server))
    print("resident MiB after each quarter:", ", ".join(f"{size:.1f}" for size in resident))
    print(f"no page in use, after {metrics['ferrofuse_preemptions_total']} preemptions")
    # The first half fills the caches of compiled passes. The store was full before it, and earns no allowance.
    allowance = GROWTH * (resident[1] - STORE_MIB)
    assert resident[-1] - resident[1] < allowance, "memory still grows in the second half"


def write_model(folder: Path) -> None:
    """The tiny chat model, with the files that make it an embedding model too."""
    shutil.copytree(FIXTURES / "chat", folder, dirs_exist_ok=True)
    (folder / "1_Pooling").mkdir()
    for name, content in json.loads((FIXTURES / "embeddings.json").read_text())["cases"][0]["files"].items():
        (folder / name).write_text(json.dumps(content))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--requests", type=int, default=40_000)
    args = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        with serve(args.binary, folder, ["--cache-memory", "128K", "--context", "2048"]) as server:
            asyncio.run(asyncio.wait_for(soak(server, args.requests), TIMEOUT_S))


if __name__ == "__main__":
    main()
