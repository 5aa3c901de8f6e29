"""Has real clients complete a turn with a tool call against `ferrofuse serve`, with a model that follows a script.

Each client gets the loopback as its only address, with its telemetry and update checks off. To be sure of that, run
this without a network: `unshare -rn sh -c 'ip link set lo up && python check_clients.py ...'`.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from load_test import TIMEOUT_S, serve

TINY = Path(__file__).parent.parent / "crates/ferrofuse-lm/tests/fixtures/chat"
QUESTION, ANSWER = "When is the tide?", "The tide is at noon."
# The model sees only the prompt's last token. The template makes that <told> once a tool has said "noon".
TEMPLATE = """{{ tools | tojson }} Calls go in <tool_call> tags, after </think>.
{% for message in messages %}<turn>{{ message.role }} {{ message.content }}{{ message.tool_calls }}</s>{% endfor %}
{% set results = messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | join %}
{% if add_generation_prompt %}<turn>assistant{{ '<told>' if 'noon' in results or not tools else ':' }}{% endif %}"""
QUIET = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "NO_PROXY": "127.0.0.1",
    "OPENAI_API_KEY": "unused",
    "ANTHROPIC_API_KEY": "unused",
} | {f"OPENCODE_DISABLE_{part}": "1" for part in ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]}


def write_model(folder: Path, name: str, arguments: dict[str, Any]) -> None:
    """A Llama whose layer has no effect. It reasons and calls a tool, or after <told> gives the answer."""
    call = json.dumps({"name": name, "arguments": arguments})
    steps = ["<think>I need", " a tool.</think>\n\n", f"<tool_call>\n{call[:-4]}", f"{call[-4:]}\n</tool_call>"]
    words = [*steps, "<told>", ANSWER]
    config, tokenizer = (json.loads((TINY / file).read_text()) for file in ["config.json", "tokenizer.json"])
    first, width, end = config["vocab_size"], config["hidden_size"], config["eos_token_id"]
    added = tokenizer["added_tokens"]
    added += [added[0] | {"id": first + at, "content": word, "special": False} for at, word in enumerate(words)]
    embeddings = np.eye(width)[[0] * first + list(range(1, len(words) + 1))]
    head = np.zeros_like(embeddings)
    for state, token in enumerate([*range(first, first + len(steps)), end, first + len(words) - 1, end]):
        head[token, state] = 20
    tensors = {"model.embed_tokens.weight": embeddings, "lm_head.weight": head, "model.norm.weight": np.ones(width)}
    for part in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{part}_proj.weight"] = np.zeros((width, width))
    for part in ["input", "post_attention"]:
        tensors[f"model.layers.0.{part}_layernorm.weight"] = np.ones(width)
    config |= {"vocab_size": len(head), "num_hidden_layers": 1, "max_position_embeddings": 131072}
    config |= {"intermediate_size": width, "head_dim": width, "num_attention_heads": 1, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    shutil.copy(TINY / "tokenizer_config.json", folder)
    save_file({name: tensor.astype("f4") for name, tensor in tensors.items()}, folder / "model.safetensors")


@contextlib.contextmanager
def calling(binary: str, name: str, arguments: dict[str, Any]) -> Iterator[str]:
    """The URL of a server whose model calls this tool."""
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), name, arguments)
        with serve(binary, folder, ["--served-model-name", "local", "--cache-memory", "64M"]) as server:
            os.environ |= {"OPENAI_BASE_URL": server.url, "ANTHROPIC_BASE_URL": server.url.removesuffix("/v1")}
            yield server.url


def run_agent(command: list[str], home: str, **variables: str) -> None:
    """Runs a command in an empty home, with a file there for its tool to read."""
    Path(home, "tide.txt").write_text("noon")
    env = QUIET | {"PATH": os.environ["PATH"], "HOME": home} | variables
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": TIMEOUT_S}
    done = subprocess.run([*command, QUESTION], cwd=home, env=env, check=False, **options)
    assert done.returncode == 0 and ANSWER in done.stdout, done.stdout[-2000:] + done.stderr[-2000:]


def tide(port: str) -> str:
    """The time of high water."""
    return "noon" if port == "Leith" else "never"


def check_codex(binary: str) -> None:
    with calling(binary, "exec_command", {"cmd": "cat tide.txt"}) as url, tempfile.TemporaryDirectory() as home:
        settings = f"""
            model = "local"
            model_provider = "ferrofuse"
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            otel.metrics_exporter = "none"
            features = {{ plugins = false, apps = false }}
            model_providers.ferrofuse = {{ name = "ferrofuse", base_url = "{url}" }}
        """
        Path(home, "config.toml").write_text(settings)
        run_agent(["codex", "exec", "--skip-git-repo-check"], home, CODEX_HOME=home)


def check_opencode(binary: str) -> None:
    with calling(binary, "read", {"filePath": "tide.txt"}) as url, tempfile.TemporaryDirectory() as home:
        model = {"options": {"reasoningEffort": "high"}}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": url}, "models": {"local": model}}
        config = {"provider": {"ferrofuse": provider}, "model": "ferrofuse/local"}
        quiet = {"enabled_providers": ["ferrofuse"], "autoupdate": False, "share": "disabled"}
        run_agent(["opencode", "run", "--pure"], home, OPENCODE_CONFIG_CONTENT=json.dumps(config | quiet))


def check_claude_code(binary: str) -> None:
    with tempfile.TemporaryDirectory() as home, calling(binary, "Read", {"file_path": f"{home}/tide.txt"}) as url:
        switches = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"]
        run_agent(["claude", "-p"], home, ANTHROPIC_BASE_URL=url.removesuffix("/v1"), **dict.fromkeys(switches, "1"))


def check_pydantic_ai(binary: str) -> None:
    from pydantic_ai import Agent

    with calling(binary, "tide", {"port": "Leith"}):
        for model in ["openai:local", "openai-chat:local", "anthropic:local"]:
            assert Agent(model, tools=[tide]).run_sync(QUESTION).output == ANSWER


def check_langchain(binary: str) -> None:
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    with calling(binary, "tide", {"port": "Leith"}):
        for streaming in [False, True]:
            models = [ChatOpenAI(model="local", streaming=streaming, use_responses_api=new) for new in [False, True]]
            for model in [*models, ChatAnthropic(model="local", streaming=streaming)]:
                assert create_agent(model, [tide]).invoke({"messages": QUESTION})["messages"][-1].text == ANSWER


def check_litellm(binary: str) -> None:
    import litellm

    litellm.telemetry, litellm.suppress_debug_info = False, True
    with calling(binary, "tide", {}) as url:
        for provider, base in [("openai", url), ("hosted_vllm", url), ("anthropic", url.removesuffix("/v1"))]:
            with contextlib.suppress(litellm.ContextWindowExceededError):
                litellm.completion(f"{provider}/local", [{"role": "user", "content": "x" * 200_000}], api_base=base)
                raise AssertionError(f"{provider} raises no error")


def main() -> None:
    checks = [check_codex, check_opencode, check_claude_code, check_pydantic_ai, check_langchain, check_litellm]
    by_name = {check.__name__.removeprefix("check_"): check for check in checks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--clients", nargs="+", choices=by_name, default=by_name)
    args = parser.parse_args()
    os.environ |= QUIET
    for name in args.clients:
        by_name[name](args.binary)
        print("ok", name, flush=True)


if __name__ == "__main__":
    main()
