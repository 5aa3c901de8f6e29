"""Times greedy decoding with each kind of draft beside `--draft none`, in turns. Other flags go to the servers."""

import argparse
import asyncio
import json
import statistics
import time

from load_test import Server, serve
from soak_server import CHAT, idle_metrics

CODE = '''def load_records(path):
    """Reads one JSON object from each line of a file."""
    records = []
    with open(path, encoding="utf-8") as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                records.append(json.loads(line))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from error
    return records


def count_by_field(path, field):
    counts = {}
    for record in load_records(path):
        value = record.get(field, "missing")
        counts[value] = counts.get(value, 0) + 1
    return sorted(counts.items(), key=lambda item: item[1], reverse=True)
'''
EDITS = [f"Rename `load_records` to `read_rows` in this code, and give all of it back.\n\n```python\n{CODE}```"]
FOR_CODE = [
    "Write a Python function that merges two sorted lists.",
    "Write a Python class for a stack, with push, pop and peek.",
    "Write a Python function that finds a value in a sorted list by binary search.",
    "Write a Python function that counts the words in a text file.",
    "Write a Python function that gives the primes below n.",
]
FOR_PROSE = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "How did the printing press change Europe?",
    "What should I think about before adopting a dog?",
    "Describe a walk through a forest in autumn.",
]


async def decode(server: Server, prompt: str, tokens: int) -> tuple[str, int, float]:
    """A reply, and its tokens and seconds after the first."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0, "stream": True}
    body["stream_options"] = {"include_usage": True}
    status, reader, writer = await server.send(CHAT, json.dumps(body).encode())
    assert status == 200, await reader.read()
    events = [(time.perf_counter(), json.loads(line[6:])) async for line in reader if line.startswith(b"data: {")]
    writer.close()
    pieces = [(at, choice["delta"].get("content")) for at, event in events for choice in event["choices"]]
    start = next(at for at, text in pieces if text)
    end, last = events[-1]
    return "".join(text or "" for _, text in pieces), last["usage"]["completion_tokens"] - 1, end - start


async def compare(servers: list[Server], prompts: list[str], args: argparse.Namespace) -> dict[str, float]:
    rates = []
    # The first round compiles the passes.
    for _ in range(1 + args.rounds):
        pairs = [[await decode(server, prompt, args.tokens) for server in servers] for prompt in prompts]
        sides = zip(*pairs, strict=True)
        rates.append([sum(count for _, count, _ in side) / sum(time for _, _, time in side) for side in sides])
    plain, drafting = (statistics.median(side) for side in zip(*rates[1:], strict=True))
    metrics = await idle_metrics(servers[1])
    accepted, drafted = (int(metrics[f"ferrofuse_{kind}_tokens_total"]) for kind in ["accepted", "drafted"])
    same = sum(first[0] == second[0] for first, second in pairs)
    counts = {"accepted": accepted // len(rates), "drafted": drafted // len(rates), "same_texts": same}
    return {"tok_s": round(drafting, 2), "plain_tok_s": round(plain, 2), **counts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("binary")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--small", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the draft model")
    parser.add_argument("--tokens", type=int, default=200, help="the most of a reply")
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    flags += ["--max-sequences", "1", "--context", "2048", "--draft"]
    cases = [("an edit", "lookup", EDITS), ("code", args.small, FOR_CODE), ("prose", "auto", FOR_PROSE)]
    report = []
    with serve(args.binary, args.model, [*flags, "none"]) as plain:
        for name, draft, prompts in cases:
            with serve(args.binary, args.model, [*flags, draft]) as drafting:
                measured = asyncio.run(compare([plain, drafting], prompts, args))
            report.append({"prompts": name, "draft": draft, **measured})
            print(report[-1], flush=True)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
