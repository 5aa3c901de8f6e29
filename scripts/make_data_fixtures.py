"""Writes the Parquet files of the fine-tuning tests, with pyarrow, as the Hub's data sets are written."""

import argparse
import datetime
import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq


def tool_use(name: str, argument: str, value: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    call = {"type": "function", "function": {"name": name, "arguments": {argument: value}}}
    return {
        "messages": [{"role": "user", "content": f"{name}?"}, {"role": "assistant", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": parameters}}],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="crates/ferrofuse-lm/tests/fixtures/data")
    out: Path = parser.parse_args().out
    out.mkdir(exist_ok=True)

    rows = [tool_use("tide", "port", "Oslo"), tool_use("price", "ticker", "ACME")]
    (out / "tools.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pq.write_table(pa.Table.from_pylist(rows), out / "tools.parquet", store_schema=False)

    added = [datetime.date(2024, 5, 1), None]
    sums = pa.table({"id": [7, 8], "added": added, "question": ["2 + 2?", "3 + 3?"], "answer": [4, 6]})
    for codec in ("snappy", "zstd", "gzip"):
        pq.write_table(sums, out / f"sums-{codec}.parquet", compression=codec, row_group_size=1, store_schema=False)


if __name__ == "__main__":
    main()
