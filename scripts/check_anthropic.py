"""Starts `ferrofuse serve` on the loopback and uses it through the official `anthropic` client."""

import argparse
from typing import Any

import anthropic

from check_openai import CITY, FLAGS, KEY, QUESTION, SMOLLM2, Answer, connect
from load_test import serve

TOOLS = [{"name": "weather", "description": "Today's weather", "input_schema": CITY}]
REQUEST = {"model": "any", "messages": QUESTION, "max_tokens": 60}


def streamed(client: Any, **request: Any) -> Any:
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


def check_plain_and_streamed(client: Any) -> None:
    plain, again = client.messages.create(**REQUEST), streamed(client, **REQUEST)
    assert "Paris" in plain.content[0].text and plain.stop_reason == again.stop_reason == "end_turn", plain
    assert again.content[0].text == plain.content[0].text and again.usage.output_tokens == plain.usage.output_tokens
    counted = client.messages.count_tokens(model="any", messages=QUESTION).input_tokens
    assert counted == plain.usage.input_tokens == again.usage.cache_read_input_tokens
    stopped = streamed(client, **REQUEST, stop_sequences=[" is"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " is")
    begun = [*QUESTION, {"role": "assistant", "content": stopped.content[0].text}]
    rest = client.messages.create(**REQUEST | {"messages": begun})
    assert stopped.content[0].text + rest.content[0].text == plain.content[0].text
    assert client.models.list().data[0].display_name == plain.model


def check_schema(client: Any) -> None:
    reply = client.messages.parse(**REQUEST | {"max_tokens": 200}, output_format=Answer)
    assert isinstance(reply.parsed_output, Answer), reply


def check_tools(client: Any) -> None:
    messages: list[Any] = [{"role": "user", "content": "What is the weather in Oslo?"}]
    request = REQUEST | {"messages": messages, "tools": TOOLS}
    forced = request | {"tool_choice": {"type": "tool", "name": "weather"}}
    read = 0
    for _ in range(3):
        reply = streamed(client, **forced)
        (call,) = reply.content
        assert (reply.stop_reason, call.name, list(call.input)) == ("tool_use", "weather", ["city"]), reply
        assert reply.usage.cache_read_input_tokens >= read
        assert client.messages.create(**forced).content[0].input == call.input
        read = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "snow"}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    assert client.messages.create(**request).content


def check_errors(client: Any) -> None:
    too_long = [{"role": "user", "content": "word " * 9000}]
    cases: list[tuple[Any, dict[str, Any], type[Any], str]] = [
        (client.with_options(api_key="wrong"), {}, anthropic.AuthenticationError, "authentication_error"),
        (client, {"messages": too_long}, anthropic.BadRequestError, "prompt is too long"),
        (client, {"container": "mine"}, anthropic.BadRequestError, "`container`"),
    ]
    for caller, options, kind, mention in cases:
        try:
            caller.messages.create(**REQUEST | options)
        except anthropic.APIStatusError as error:
            assert isinstance(error, kind) and mention in error.message, error
        else:
            raise AssertionError(f"no error {mention}")


def check_same_text(client: Any, openai: Any) -> None:
    system, question = "Answer at length.", [{"role": "user", "content": "Why is the sky blue?"}]
    # Each has a cache of its own, so that each computes its prompt.
    message = client.messages.create(model="any", system=system, messages=question, max_tokens=40)
    response = openai.responses.create(model="any", instructions=system, input=question, max_output_tokens=40, user="a")
    messages = [{"role": "system", "content": system}, *question]
    chat = openai.chat.completions.create(model="any", messages=messages, max_tokens=40, user="b")
    assert message.content[0].text == response.output_text == chat.choices[0].message.content
    assert message.usage.output_tokens == 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--model", default=SMOLLM2)
    args = parser.parse_args()
    with serve(args.binary, args.model, FLAGS) as server:
        direct, url = anthropic.DefaultHttpxClient(trust_env=False), server.url.removesuffix("/v1")
        client = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, http_client=direct)
        client._strict_response_validation = True
        for check in [check_plain_and_streamed, check_schema, check_tools, check_errors]:
            check(client)
            print("ok", check.__name__.removeprefix("check_"), flush=True)
        check_same_text(client, connect(server))
        print("ok same_text")


if __name__ == "__main__":
    main()
