"""Records what transformers makes of published chat templates, for the ignored tests in `tests/lm/published.rs`.

The templates are those in llama.cpp's source, and stay out of this repository. Some print the date, so run the tests on
the same day.
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]

# Each with the tokens that end its replies.
TEMPLATES = {
    "google-gemma-4-31B-it": ["<turn|>", "<|tool_response>"],
    "openai-gpt-oss-120b": ["<|return|>", "<|call|>"],
    "Qwen-Qwen2.5-7B-Instruct": ["<|im_end|>"],
    "Qwen-Qwen3-0.6B": ["<|im_end|>"],
    "Qwen3-Coder": ["<|im_end|>"],
    "Qwen3.5-4B": ["<|im_end|>"],
    "meta-llama-Llama-3.1-8B-Instruct": ["<|eot_id|>"],
    "meta-llama-Llama-3.2-3B-Instruct": ["<|eot_id|>"],
    "mistralai-Mistral-Nemo-Instruct-2407": ["</s>"],
    "mistralai-Ministral-3-14B-Reasoning-2512": ["</s>"],
    "GLM-4.7-Flash": [],
    "LFM2-8B-A1B": ["<|im_end|>"],
    "thinkingmachines-Inkling-2-Small": ["<|content_model_end_sampling|>"],
    "LFM3": ["<|im_end|>"],
}
STOP = {"type": "object", "properties": {"hour": {"type": "integer"}, "Note": {"type": "string"}}, "required": ["hour"]}
PROPERTIES = {
    "city": {"type": "string", "description": 'Its "name" <é>.'},
    "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
    "stops": {"type": "array", "items": STOP},
    "first": STOP,
    "tags": {"type": "array", "items": {"type": "string"}, "nullable": True},
    "height": {"type": ["number", "null"], "default": 1e-07},
    "exact": {"type": "boolean", "default": False},
    "where": {"oneOf": [{"type": "string", "description": "A place."}, {"type": "integer", "default": 1}]},
    "extra": {"anyOf": [{"type": "object"}, {"type": "null"}]},
}
FUNCTIONS: list[Json] = [
    {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]}},
    {"name": "now", "parameters": {"type": "object", "properties": {}}},
]
TOOLS = [{"type": "function", "function": {"description": "Tells it.\nExactly.", **function}} for function in FUNCTIONS]
ARGUMENTS = {
    "city": 'Å, "the" {end}\n\\n',
    "stops": [{"hour": -3, "Note": ""}, {"hour": 4}],
    "tags": [],
    "height": 2.5e-09,
    "exact": True,
    "extra": None,
}
VARIABLES: list[Json] = [{}, {"enable_thinking": True, "reasoning_effort": "high"}, {"enable_thinking": False}]


def message(role: str, content: str, **more: object) -> Json:
    return {"role": role, "content": content, **more}


def call(identifier: str, name: str, arguments: Json) -> Json:
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def conversations() -> list[list[Json]]:
    weather, now = call("aaaaaaaaa", "weather", ARGUMENTS), call("bbbbbbbbb", "now", {})
    results = [message("tool", '{"rain": "é"}', tool_call_id=made["id"]) for made in (weather, now)]
    question, answer = message("user", " Rain? "), message("assistant", "No.\n\nDry.", reasoning="It is July.")
    step = message("assistant", "", tool_calls=[weather], reasoning_content="Look it up.")
    whole = [
        [message("system", "Be brief."), question, step, results[0], answer, question, answer],
        [question, message("assistant", "", tool_calls=[weather, now]), *results, answer],
        [question, message("assistant", "Let me see.", tool_calls=[now]), results[1]],
    ]
    return [
        turns[:count] for turns in whole for count in range(1, len(turns) + 1) if turns[count - 1]["role"] != "system"
    ]


def render(source: str, messages: list[Json], variables: Json, opens_reply: bool) -> str | None:
    """The text, or None if the template refuses the conversation."""
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    try:
        texts, _ = render_jinja_template(
            [messages], chat_template=source, add_generation_prompt=opens_reply, **tokens, **variables
        )
    except (TemplateError, TypeError):
        return None
    return str(texts[0])


def reply(prompt: str | None, whole: str | None, last: Json, ends: list[str]) -> Json | None:
    """How the template writes the last message after its prompt, and the parts that this has."""
    if prompt is None or whole is None or not whole.startswith(prompt):
        return None
    text = whole[len(prompt) :]
    text = text[: min((text.find(end) for end in ends if end in text), default=None)]
    reasoning = last.get("reasoning") or last.get("reasoning_content") or ""
    functions = [made["function"] for made in last.get("tool_calls", [])]
    calls = [[function["name"], function["arguments"]] for function in functions if function["name"] in text]
    # Templates differ in where they put text beside calls, and some move it.
    if last["content"] and calls:
        return None
    return {"text": text, "parts": [reasoning if reasoning in text else "", last["content"], calls]}


def cases(source: str, ends: list[str]) -> list[Json]:
    found = []
    for messages, variables, has_tools in itertools.product(conversations(), VARIABLES, [True, False]):
        given = {**variables, "tools": TOOLS} if has_tools else variables
        is_answered = messages[-1]["role"] == "assistant"
        text = render(source, messages, given, not is_answered)
        case = {"messages": messages, "variables": given, "opens_reply": not is_answered, "text": text}
        if is_answered and has_tools:
            case["reply"] = reply(render(source, messages[:-1], given, True), text, messages[-1], ends)
        found.append(case)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source")
    parser.add_argument("out", type=Path, help="the JSON file to write")
    args = parser.parse_args()
    records = []
    for name, ends in TEMPLATES.items():
        source = (args.llama_cpp / "models/templates" / f"{name}.jinja").read_text()
        records.append({"name": name, "source": source, "cases": cases(source, ends)})
    args.out.write_text(json.dumps(records))


if __name__ == "__main__":
    main()
