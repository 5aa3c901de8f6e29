"""Writes a GGUF vocabulary that shows where a text is split, and llama.cpp's tokens for it under each pre-tokenizer."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import gguf

FOLDER = Path(__file__).resolve().parent.parent / "crates/ferrofuse-lm/tests/fixtures/gguf-vocabulary"
TEXT = "He'S we'll camelCase приВет e\u0301té 1234567   89 a+=`b`~/\n/(x, y).z\r\n\n  \u3000中文かな한글，ok٣٤ $5  "
NAMES = """default falcon gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling smollm
starcoder refact command-r codeshell exaone minerva-7b llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2
smaug-bpe dbrx chatglm-bpe qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open grok-2 qwen35 seed-coder
gpt-4o llama4 kanana2 minimax-m2 tekken bloom poro-chat gpt3-finnish viking deepseek-coder deepseek-llm deepseek-v3
hunyuan-dense joyai-llm"""
# Versions of llama.cpp differ in how some treat one character, so their text goes without it.
OMITTED = {
    **dict.fromkeys(["gpt-4o", "llama4", "kanana2", "minimax-m2", "tekken"], "\u0301"),
    **dict.fromkeys(["deepseek-v3", "hunyuan-dense", "joyai-llm"], "~"),
}
LONGEST_TOKEN = 5


def byte_letters() -> list[str]:
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]


def write(path: Path, name: str | None) -> None:
    """Each short run of the text's bytes is a token, so a word's tokens show where it starts and ends."""
    letters = byte_letters()
    spelled = "".join(letters[byte] for byte in TEXT.encode())
    sizes = range(LONGEST_TOKEN, 1, -1)
    runs = list(dict.fromkeys(spelled[at : at + size] for size in sizes for at in range(len(spelled) - size + 1)))
    # No merge makes the last token.
    tokens = [*letters, "<s>", "</s>", *runs, "ĠcamelCase"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    if name:
        writer.add_tokenizer_pre(name)
    writer.add_token_list(tokens)
    writer.add_token_merges([f"{run[:-1]} {run[-1]}" for run in runs])
    writer.add_token_types([3 if token in ("<s>", "</s>") else 1 for token in tokens])
    writer.add_bos_token_id(256)
    writer.add_eos_token_id(257)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenize", type=Path, help="llama.cpp's program llama-tokenize")
    args = parser.parse_args()
    FOLDER.mkdir(exist_ok=True)
    write(FOLDER / "vocabulary.gguf", None)
    groups: dict[tuple[str, bytes], list[str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "vocabulary.gguf"
        for name in NAMES.split():
            write(path, name)
            text = TEXT.replace(OMITTED[name], "") if name in OMITTED else TEXT
            command = [args.tokenize, "--model", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
            ids = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
            groups.setdefault((text, ids), []).append(name)
    expected = [[names, text, json.loads(ids)] for (text, ids), names in groups.items()]
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
