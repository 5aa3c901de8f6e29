"""Starts `ferrofuse serve` on the loopback and uses it through the official `openai` client."""

import argparse
import json
import math
from typing import Any, Literal

import openai
import pydantic

from load_test import Server, serve

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# The first values of sentence-transformers' vectors.
VECTORS = {
    "The tide is high.": [-0.024232, 0.039048, 0.11804, -0.05487],
    "Paris is the capital of France.": [0.100705, 0.037153, 0.028226, -0.041668],
}
KEY = "a key for this check"
FLAGS = ["--api-key", KEY, "--dtype", "f32", "--cache-memory", "400M"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 30}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's weather", "parameters": CITY}}]


class Place(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=30)
    kind: Literal["city", "river"]


class Answer(pydantic.BaseModel):
    place: Place
    certain: bool


def connect(server: Server) -> Any:
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=server.url, api_key=KEY, max_retries=0, http_client=direct)
    # The client's types are generated from OpenAI's specification, and it can hold every response to them.
    client._strict_response_validation = True
    return client


def ask(client: Any, **options: Any) -> Any:
    return client.chat.completions.create(**{"model": "any", "messages": QUESTION, "max_tokens": 60} | options)


def check_plain_and_streamed(client: Any) -> None:
    plain = ask(client)
    assert "Paris" in plain.choices[0].message.content and plain.choices[0].finish_reason == "stop", plain
    *chunks, last = ask(client, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == plain.choices[0].message.content
    assert last.choices == [] and last.usage.total_tokens == plain.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == plain.usage.prompt_tokens
    short = ask(client, max_tokens=None, max_completion_tokens=3)
    assert (short.usage.completion_tokens, short.choices[0].finish_reason) == (3, "length")


def check_text(client: Any) -> None:
    whole = ask(client).choices[0].message.content
    pieces = [chunk.choices[0].delta.content or "" for chunk in ask(client, stream=True, stop="nce is P")]
    assert "".join(pieces) == whole[: whole.index("nce is P")]
    # No token spells these characters, so they come as bytes.
    spelled = {"type": "json_schema", "json_schema": {"name": "word", "schema": {"const": "𝄞 ᚠ"}}}
    pieces = [chunk.choices[0].delta.content or "" for chunk in ask(client, stream=True, response_format=spelled)]
    assert json.loads("".join(pieces)) == "𝄞 ᚠ"


def check_sampling(client: Any) -> None:
    options = {"temperature": 1.5, "seed": 7, "n": 2, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    first, again = ([choice.message.content for choice in ask(client, **options).choices] for _ in range(2))
    assert first == again and first[0] != first[1], (first, again)
    choice = ask(client, logprobs=True, top_logprobs=2).choices[0]
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == choice.message.content
    assert all(entry.logprob == entry.top_logprobs[0].logprob <= 0 for entry in choice.logprobs.content)


def check_completions(client: Any) -> None:
    reply = client.completions.create(model=client.models.list().data[0].id, prompt="One, two, three,", logprobs=1)
    assert reply.choices[0].text.startswith(" four") and len(reply.choices[0].logprobs.tokens) == 16, reply


def check_schema(client: Any) -> None:
    reply = client.chat.completions.parse(model="any", messages=QUESTION, response_format=Answer)
    assert isinstance(reply.choices[0].message.parsed, Answer), reply


def check_tools(client: Any) -> None:
    messages: list[Any] = [{"role": "user", "content": "What is the weather in Oslo?"}]
    forced = {
        "messages": messages,
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    }
    choice = ask(client, **forced).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert list(json.loads(call.function.arguments)) == ["city"]
    with client.chat.completions.stream(model="any", **forced) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments
    # So small a model cannot be relied on to use the result, but it must be given it.
    results = [{"role": "tool", "tool_call_id": call.id, "content": text} for text in ("snow", "snow and wind")]
    short, long = (ask(client, messages=[*messages, choice.message, result], tools=TOOLS) for result in results)
    assert long.usage.prompt_tokens == short.usage.prompt_tokens + 2 and long.usage.completion_tokens > 0

    strict = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]
    free = ask(client, tools=strict).choices[0].message
    assert free.content or all(list(json.loads(call.function.arguments)) == ["city"] for call in free.tool_calls)


def streamed_response(client: Any, **request: Any) -> Any:
    with client.responses.stream(model="any", max_output_tokens=60, **request) as stream:
        return stream.get_final_response()


def check_responses(client: Any) -> None:
    plain = client.responses.create(model="any", input=QUESTION)
    assert plain.output_text == ask(client).choices[0].message.content and plain.status == "completed", plain
    assert streamed_response(client, input=QUESTION).output_text == plain.output_text
    assert client.responses.retrieve(plain.id) == plain
    client.responses.delete(plain.id)
    parsed = client.responses.parse(model="any", input=QUESTION, text_format=Answer)
    assert isinstance(parsed.output_parsed, Answer), parsed


def check_response_tools(client: Any) -> None:
    tools = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}, {"type": "web_search"}]
    forced = {"tools": tools, "tool_choice": {"type": "function", "name": "weather"}}
    items: list[Any] = [{"role": "user", "content": "What is the weather in Oslo?"}]
    previous = None
    for _ in range(3):
        stored = streamed_response(client, input=items[-1:], previous_response_id=previous, **forced)
        (call,) = stored.output
        assert (call.name, list(json.loads(call.arguments))) == ("weather", ["city"]), stored
        resent = client.responses.create(model="any", input=items, store=False, **forced)
        assert resent.output[0].arguments == call.arguments
        assert resent.usage.input_tokens_details.cached_tokens == stored.usage.input_tokens
        items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "snow"}]
        previous = stored.id
    assert client.responses.create(model="any", input=items, tools=tools, max_output_tokens=20).output


def check_errors(client: Any) -> None:
    too_long = [{"role": "user", "content": "word " * 9000}]
    cases: list[tuple[Any, dict[str, Any], type[Any], str]] = [
        (client.with_options(api_key="wrong"), {}, openai.AuthenticationError, "invalid_api_key"),
        (client, {"messages": too_long}, openai.BadRequestError, "context_length_exceeded"),
        (client, {"modalities": ["text", "audio"]}, openai.BadRequestError, "unsupported_parameter"),
    ]
    for caller, options, kind, code in cases:
        try:
            ask(caller, **options)
        except openai.APIStatusError as error:
            assert isinstance(error, kind) and error.code == code, error
        else:
            raise AssertionError(f"no error {code}")


def check_embeddings(client: Any) -> None:
    # Unless told otherwise, the client asks for base64. It checks a response's types before it decodes that.
    client._strict_response_validation = False
    for options in [{}, {"encoding_format": "float"}]:
        reply = client.embeddings.create(model="any", input=list(VECTORS), **options)
        for entry, expected in zip(reply.data, VECTORS.values(), strict=True):
            assert len(entry.embedding) == 384 and math.dist(entry.embedding[:4], expected) < 1e-5, entry
    short = client.embeddings.create(model="any", input="The tide is high.", dimensions=64).data[0].embedding
    assert len(short) == 64 and math.isclose(math.hypot(*short), 1, rel_tol=1e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--model", default=SMOLLM2)
    args = parser.parse_args()
    with serve(args.binary, args.model, FLAGS) as server:
        checks = [check_plain_and_streamed, check_text, check_sampling, check_completions, check_schema, check_tools]
        for check in [*checks, check_responses, check_response_tools, check_errors]:
            check(connect(server))
            print("ok", check.__name__.removeprefix("check_"), flush=True)
    with serve(args.binary, MINILM, FLAGS) as server:
        check_embeddings(connect(server))
        print("ok embeddings")


if __name__ == "__main__":
    main()
