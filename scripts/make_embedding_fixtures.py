"""Records what sentence-transformers makes of some texts with the tiny chat model, under each kind of pooling."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer

FIXTURES = Path(__file__).resolve().parent.parent / "crates/ferrofuse-lm/tests/fixtures"
# The last is longer than a chunk of a prompt.
TEXTS = ["Why is the sky BLUE?", "a", "Größe, 東京", "one two three " * 45]
PROMPTS = {"prompts": {"query": "Find: ", "document": ""}, "default_prompt_name": "query"}


def files(pooling: dict[str, Any], normalises: bool, transformer: dict[str, Any], model: dict[str, Any]) -> Any:
    """The files that make a folder an embedding model's."""
    classes = ["Transformer", "Pooling", "Normalize"][: 2 + normalises]
    modules = [
        {"name": str(at), "path": f"{at}_{name}" if at else "", "type": f"sentence_transformers.models.{name}"}
        for at, name in enumerate(classes)
    ]
    return {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": 20} | pooling,
        "sentence_bert_config.json": transformer,
        "config_sentence_transformers.json": model,
    }


CASES = [
    files({"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, True, {}, PROMPTS),
    files({"pooling_mode": "mean"}, False, {}, {}),
    files({"pooling_mode": "mean", "include_prompt": False}, True, {"max_seq_length": 12}, PROMPTS),
    files({"pooling_mode": "max"}, False, {"do_lower_case": True}, {}),
    files({"pooling_mode_mean_sqrt_len_tokens": True}, False, {}, {}),
    files({"pooling_mode_cls_token": True}, True, {}, {}),
]


def vectors(case: dict[str, Any]) -> list[list[float]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(FIXTURES / "chat", Path(scratch) / "model"))
        (folder / "chat_template.jinja").unlink()
        (folder / "1_Pooling").mkdir()
        for name, content in case.items():
            (folder / name).write_text(json.dumps(content))
        model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
        model.tokenizer.pad_token = model.tokenizer.eos_token
        return [[round(value, 6) for value in vector] for vector in model.encode(TEXTS, batch_size=1).tolist()]


if __name__ == "__main__":
    cases = [{"files": case, "vectors": vectors(case)} for case in CASES]
    (FIXTURES / "embeddings.json").write_text(json.dumps({"texts": TEXTS, "cases": cases}) + "\n")
