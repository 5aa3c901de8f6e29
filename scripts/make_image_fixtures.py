"""Writes some image files, and a tiny Qwen3.5 (also through llama.cpp's converter) and Qwen3.8-Flash-Next.

Beside them go the pixel values of transformers' default processor, and the models' logits for a chat with two images.
Those come from the processor that uses Pillow, whose pixel values are ferrofuse's to the bit.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors.torch import save_file
from transformers import (
    AutoTokenizer,
    Qwen2VLImageProcessor,
    Qwen2VLImageProcessorPil,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)
from transformers.image_transforms import convert_to_rgb

from make_checkpoint import random_model
from make_draft_head_fixture import CONVERT
from make_fixtures import EXPERTS, FIXTURES, save
from shapes import Config, shape

IMAGES = FIXTURES / "images"
ORIENTATION = 0x0112
WIDTH, PATCH, MERGED, NEW_TOKENS = 20, 2, 2, 12
TEXT = {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "vocab_size": 288,
    "hidden_size": WIDTH,
    "intermediate_size": 27,
    "head_dim": 24,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 6,
    "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 2, 1]},
}
TOWER = {"depth": 2, "hidden_size": 24, "intermediate_size": 19, "num_heads": 2, "num_position_embeddings": 25}
PREPROCESSOR = {
    "patch_size": PATCH,
    "merge_size": MERGED,
    "size": {"shortest_edge": 160, "longest_edge": 800},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.25, 0.5],
}
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}<turn>{{ message.role }}:
    {%- if message.content is string %}{{ message.content }}
    {%- else %}{% for part in message.content %}
        {{- '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}
    {%- endfor %}{% endif %}{{ eos_token }}
{%- endfor %}{{ '<turn>assistant:' if add_generation_prompt }}"""
QUESTION = [
    {"type": "text", "text": "Here is one picture, for a start: "},
    {"type": "image"},
    {"type": "text", "text": " and "},
    {"type": "image"},
    {"type": "text", "text": "Compare."},
]


def write_images() -> None:
    """Noise has the sharp edges at which ways to resize differ most."""
    shutil.rmtree(IMAGES, ignore_errors=True)
    IMAGES.mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (29, 43, 4), dtype=np.uint8)
    rgba = Image.fromarray(noise)
    rgb, small = rgba.convert("RGB"), Image.fromarray(noise[:11, :6, :3])
    for mode in ["RGBA", "RGB", "LA", "L", "1"]:
        rgba.convert(mode).save(IMAGES / f"{mode.lower()}.png")
    rgb.quantize(16).save(IMAGES / "palette.png", transparency=3)
    for name, image in [("rgb", rgb), ("small", small), ("grey", rgb.convert("L")), ("cmyk", rgb.convert("CMYK"))]:
        image.save(IMAGES / f"{name}.jpg")
    rgb.save(IMAGES / "progressive.jpg", progressive=True)
    rgb.save(IMAGES / "lossy.webp")
    rgba.save(IMAGES / "lossless.webp", lossless=True)
    for extension in ["png", "webp"]:
        frames = [small.rotate(180)]
        small.save(IMAGES / f"animated.{extension}", save_all=True, append_images=frames, lossless=True)
    for orientation in range(2, 9):
        exif = Image.Exif()
        exif[ORIENTATION], exif.endian = orientation, "<>"[orientation % 2]
        small.save(IMAGES / f"turned-{orientation}.{['jpg', 'png', 'webp'][orientation % 3]}", exif=exif)


def load(path: Path) -> np.ndarray:
    """Upright and on white. transformers' `load_image` would drop the alpha channel instead."""
    pixels: np.ndarray = convert_to_rgb(ImageOps.exif_transpose(Image.open(path)), return_numpy=True)
    return pixels


def pixel_values(path: Path) -> torch.Tensor:
    """From the processor's patches back to [height, width, 3]."""
    result = Qwen2VLImageProcessor(**PREPROCESSOR)(load(path), return_tensors="pt")
    _, rows, columns = result.image_grid_thw[0].tolist()
    patches = result.pixel_values.view(rows // MERGED, columns // MERGED, MERGED, MERGED, 3, 2, PATCH, PATCH)
    pixels: torch.Tensor = patches[:, :, :, :, :, 0].permute(0, 2, 5, 1, 3, 6, 4).reshape(rows * PATCH, -1, 3)
    return pixels.contiguous()


def make_processor() -> Any:
    tokenizer = AutoTokenizer.from_pretrained(FIXTURES / "chat")
    tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return Qwen3VLProcessor(Qwen2VLImageProcessorPil(**PREPROCESSOR), tokenizer, Qwen3VLVideoProcessor(), TEMPLATE)


def write_model(name: str, model_type: str, text: Config) -> Path:
    """The logits are those after each token of the prompt, and then those of greedy decode steps."""
    processor = make_processor()
    tower = TOWER | {"patch_size": PATCH, "out_hidden_size": WIDTH}
    whole = {"model_type": model_type, "text_config": text, "vision_config": tower, "tie_word_embeddings": True}
    model = random_model(whole | {"image_token_id": processor.image_token_id})
    chat = processor.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True)
    images = [load(IMAGES / file) for file in ["rgba.png", "small.jpg"]]
    prompt = processor(text=chat, images=images, add_special_tokens=False, return_tensors="pt")
    logits = model(**prompt).logits[0]
    reply = model.generate(
        **prompt, max_new_tokens=NEW_TOKENS, eos_token_id=-1, output_logits=True, return_dict_in_generate=True
    )
    expected = {"tokens": reply.sequences[0, :-1].to(torch.uint32), "logits": torch.cat([logits, *reply.logits[1:]])}
    folder = save(model, name)
    processor.save_pretrained(folder)
    save_file(expected, folder / "expected.safetensors")
    return folder


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder of llama.cpp's source")
    args = parser.parse_args()
    write_images()
    save_file({path.name: pixel_values(path) for path in sorted(IMAGES.iterdir())}, IMAGES / "expected.safetensors")
    sparse = TEXT | EXPERTS | {"num_hidden_layers": 3, "indexer_head_dim": 12, "shared_expert_intermediate_size": 9}
    write_model("qwen4-exp-vision", "qwen4_exp", shape("tiny-qwen4-exp", sparse)["text_config"])
    folder = write_model("qwen3.5-vision", "qwen3_5", shape("tiny-qwen3.5", TEXT)["text_config"])
    converted = FIXTURES / "qwen3.5-vision-gguf"
    converted.mkdir(exist_ok=True)
    for name, flag in [("model", "--no-mtp"), ("mmproj", "--mmproj")]:
        arguments = [str(folder), flag, "--outtype", "bf16", "--outfile", str(converted / f"{name}-BF16.gguf")]
        subprocess.run([sys.executable, "-c", CONVERT, *arguments], cwd=args.llama_cpp, check=True)


if __name__ == "__main__":
    main()
