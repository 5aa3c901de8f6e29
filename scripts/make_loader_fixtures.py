"""Records what transformers makes of the tiny models when their JSON files are edited, or further files lie beside them.

Each case in loaders.json has the edits, and the logits, tokens or prompt that come of them.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from make_checkpoint import logits
from make_fixtures import FIXTURES, write_json

# By file name: the whole text, fields to set, or None to remove the file. A field set to ABSENT is removed.
Edits = dict[str, Any]
ABSENT = "(absent)"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
CONFIGS: list[tuple[str, dict[str, Any]]] = [
    ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 500.0}),
    ("llama", {"rope_scaling": {"rope_theta": 700.0}}),
    ("llama", {"rope_scaling": {}}),
    ("llama", {"rope_parameters": ABSENT, "rope_theta": 500.0, "rope_scaling": None}),
    ("llama", {"rope_parameters": PLAIN, "rope_theta": 90.0}),
    ("llama", {"rope_parameters": PLAIN, "partial_rotary_factor": 0.7}),
    ("llama", {"rope_parameters": YARN, "original_max_position_embeddings": 512}),
    ("llama", {"rope_parameters": YARN | {"beta_fast": 0, "attn_factor": 0.5}, "attention_factor": 0.5}),
    ("qwen3.5-moe", {"rope_parameters": PLAIN, "partial_rotary_factor": ABSENT}),
    ("qwen3.5-moe", {"rope_parameters": PLAIN, "partial_rotary_factor": 0.5}),
    ("qwen3.5-moe", {"linear_conv_kernel_dim": ABSENT, "rms_norm_eps": ABSENT}),
    ("qwen3.5", {"sliding_window": 4, "rms_norm_eps": 0.5, "tie_word_embeddings": False}),
    ("qwen2", {"tie_word_embeddings": True}),
]

NAMED = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ image_token }}"
TEXT = "the<a> thing <b> the<turn>theory</s> of<|endoftext|>"
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": False}
PIECES = ["<unk>", "<s>", "</s>", "<turn>", "▁", *"abefghinorty<>|dx", "th", "the", "▁the"]
# As transformers 4 wrote it for Llama 2.
SENTENCE_PIECE = {
    "added_tokens": [FLAGS | {"id": i, "content": piece, "special": True} for i, piece in enumerate(PIECES[:4])],
    "normalizer": {
        "type": "Sequence",
        "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ],
    },
    "pre_tokenizer": None,
    "post_processor": None,
    "decoder": {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    "model": {
        "type": "BPE",
        "vocab": {piece: i for i, piece in enumerate(PIECES)},
        "merges": [["t", "h"], ["th", "e"], ["▁", "the"]],
    },
}


def config(**fields: Any) -> Edits:
    return {"tokenizer_config.json": fields}


def llama(**fields: Any) -> Edits:
    return {"tokenizer.json": SENTENCE_PIECE} | config(tokenizer_class="LlamaTokenizerFast", **fields)


def listed(tokens: dict[int, dict[str, Any]], **fields: Any) -> Edits:
    return config(added_tokens_decoder={str(i): FLAGS | token for i, token in tokens.items()}, **fields)


TOKENIZERS: list[Edits] = [
    listed({276: {"content": "<a>"}, 275: {"content": "<b>", "special": True, "lstrip": True, "rstrip": True}}),
    listed({2: {"content": "<turn>"}, 260: {"content": "the", "single_word": True}}),
    config(pad_token="<b>", additional_special_tokens=["<a>"]),
    config(extra_special_tokens={"image_token": "<a>"}, pad_token="ing"),
    config(extra_special_tokens=["<b>", "<a>"], add_bos_token=False, add_eos_token=True),
    config(split_special_tokens=True),
    config(tokenizer_class="GPT2Tokenizer", add_prefix_space=True, eos_token=ABSENT),
    config(tokenizer_class="LlamaTokenizer", unk_token=None),
    {"added_tokens.json": {"<b>": 276, "<a>": 275}, "special_tokens_map.json": {"pad_token": "<b>"}},
    {"special_tokens_map.json": {"eos_token": FLAGS | {"content": "<turn>"}}},
    {"special_tokens_map.json": {"eos_token": "<turn>", "pad_token": "<a>"}} | listed({2: {"content": "<turn>"}}),
    llama(),
    llama(legacy=True),
    llama(add_prefix_space=False, bos_token=ABSENT),
    llama() | {"config.json": {"model_type": "mistral"}},
]

NO_FILE: Edits = {"chat_template.jinja": None}
BOTH = [{"name": "default", "template": "listed"}, {"name": "tool_use", "template": "listed for tools"}]
TEMPLATES: list[Edits] = [
    {"chat_template.jinja": "own"} | config(chat_template=BOTH),
    {"chat_template.jinja": "own", "additional_chat_templates/tool_use.jinja": "for tools"},
    {"chat_template.jinja": "own", "chat_template.json": {"chat_template": "the processor's"}},
    NO_FILE | {"additional_chat_templates/default.jinja": "further"} | config(chat_template=BOTH),
    NO_FILE | config(chat_template=BOTH),
    NO_FILE | config(chat_template={"default": "named", "tool_use": "named for tools"}),
]

FLOATS = {"big": 1e20, "small": 1e-7, "plain": 0.5, "schema": {"min": -1.5e-5, "enum": [1e16, "it's", None, 2.0]}}
SPELLINGS = [
    "{{ big }} {{ small }} {{ plain }} {{ [big, small] }} {{ schema }} {{ plain * 1e-9 }}",
    "{{ small | string }} {{ schema | string }} {{ [small, 'a', 1] | join(', ') }} {{ schema | tojson }}",
    "{{ 'a~' ~ small ~ '}}' ~ schema.min ~ schema['enum'][0] ~ (big * 2) ~ plain * small }}",
    "~{# ~ #}{%- set x = small ~ big if small < plain else 0 -%} {{ x }}{% raw %}{{ a ~ b }}{% endraw %}",
    "{% if small ~ '' == '1e-07' %}{{ {'k': 'v' ~ small}['k'] + 'w' ~ small | abs }}{% endif %}",
    r"{{ '{\n' | indent(4, first=true) }}|{{ 'a\n\nb\r\nc\rd\n\n' | indent }}|{{ '' | indent(2, true) }}",
    r"{{ 'a\n\nb\n' | indent('> ', blank=true) }}|{{ schema | tojson(indent=1) | indent(width=3) }}",
    "{{- '<a>' | safe + schema.enum[1] + '\"&/' | safe + schema | tojson -}} {{ '<' + '>' + '&' | safe + '<' }}",
    "{%- set x = '<' | safe -%} {{ '<' + x }} {{ '<' ~ x ~ x + '<' }} {{ x ~ x + '<' }} {{ x | trim + '<' }}",
    "{{ '\"a/b\\'' | e }} {{ '<' | escape | e + '>' }} {{ ('a\\n<' | safe | indent(1)) + '<' }} {{ '+' | safe }}",
    "{{ 1 + 2 - 3 + -4 * -1 + plain }} {{ ([1] + [2, 1 + 2]) | join | safe }} {{ 'a' + ('b' if 1 + 1 > 1 else 'c') }}",
    "{% for x in [1] + [2] if x + 1 is not none %}{{ {'in': 'a' | safe}.in + '<' if not x + 1 == 2 }}{% endfor %}",
    "{% macro m(a='x' + '<') %}{{ a }}{% endmacro %}{{+ m() + '<' }} {{ m(a='<' | safe + '<') + '>' ~ nothing }}",
]


def edit(folder: Path, edits: Edits) -> None:
    for name, change in edits.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if change is None:
            path.unlink()
        elif isinstance(change, str):
            path.write_text(change, encoding="utf-8")
        else:
            fields = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
            write_json(path, {key: value for key, value in (fields | change).items() if value != ABSENT})


def case(model: str, edits: Edits, observe: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(FIXTURES / model, Path(scratch) / "model")
        edit(folder, edits)
        return {"model": model, "edits": edits} | observe(folder)


def last_logits(folder: Path) -> dict[str, Any]:
    tokens = load_file(folder / "expected.safetensors")["tokens"].tolist()[:24]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", experts_implementation="eager")
    row = logits(model, tokens)[-1]
    return {"logits": [float(f"{x:.7g}") for x in row]}


def encoded(folder: Path) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(TEXT)
    named = tokenizer.apply_chat_template([{"role": "user", "content": ""}], chat_template=NAMED, tokenize=False)
    return {"ids": ids, "decoded": tokenizer.decode(ids, skip_special_tokens=True), "named": named}


def prompts(folder: Path) -> dict[str, Any]:
    tokenizer, messages = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": ""}]
    offers: list[Any] = [None, []]
    return {"prompts": [tokenizer.apply_chat_template(messages, tools=tools, tokenize=False) for tools in offers]}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    spelled = [[source, render_jinja_template([[]], chat_template=source, **FLOATS)[0][0]] for source in SPELLINGS]
    cases = {
        "configs": [case(model, {"config.json": fields}, last_logits) for model, fields in CONFIGS],
        "text": TEXT,
        "named": NAMED,
        "tokenizers": [case("chat", edits, encoded) for edits in TOKENIZERS],
        "templates": [case("chat", edits, prompts) for edits in TEMPLATES],
        "floats": FLOATS,
        "spellings": spelled,
    }
    write_json(FIXTURES / "loaders.json", cases)


if __name__ == "__main__":
    main()
