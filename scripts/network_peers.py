"""Times ferrofuse-nn's `networks` bench and eager PyTorch in turns, and prints how many times as fast ferrofuse is.

The CPU runs f32 on one thread, by CPU time, and PyTorch gets the faster of its two memory formats. With `--cuda` both
run bf16, with channels last.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

Work = Callable[[], object]

ON_CPU = ["gpt2:1", "minilm:4", "resnet:1", "resnet_gradient:1", "depthwise:1", "lstm_gradient:16"]
ON_CUDA = ["resnet:1", "resnet:64"]
TOKENS = 128


def conv_and_norm(inputs: int, outputs: int, taps: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = conv_and_norm(inputs, outputs, 3, stride), conv_and_norm(outputs, outputs, 3, 1)
        self.shortcut = conv_and_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.second(self.first(x).relu_())
        return y.add_(self.shortcut(x)).relu_()


def resnet() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [conv_and_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


def on_images(name: str, batch: int, layout: torch.memory_format) -> Work:
    model, shape = (
        (nn.Conv2d(96, 96, 3, 1, 1, groups=96, bias=False), (96, 56, 56))
        if name == "depthwise"
        else (resnet(), (3, 224, 224))
    )
    for parameter in model.eval().parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=layout)
    images, labels = torch.randn(batch, *shape).contiguous(memory_format=layout), torch.arange(batch)
    if name == "resnet_gradient":
        return lambda: torch.autograd.grad(nn.functional.cross_entropy(model(images), labels), list(model.parameters()))
    return torch.inference_mode()(lambda: model(images))


def on_tokens(name: str, batch: int) -> Work:
    import transformers  # It is slow to import.

    tokens = torch.arange(batch * TOKENS).reshape(batch, TOKENS)
    if name == "minilm":
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
        bert = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False).eval()
        return torch.inference_mode()(lambda: bert(tokens))
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
    with torch.inference_mode():
        cache = gpt2(tokens, logits_to_keep=1).past_key_values
    return torch.inference_mode()(lambda: (gpt2(tokens[:, :1], cache=cache), cache.crop(-1)))


def lstm_gradient(batch: int) -> Work:
    lstm, x = nn.LSTM(128, 256, batch_first=True), torch.randn(batch, 100, 128)
    return lambda: torch.autograd.grad(lstm(x)[0].square().mean(), list(lstm.parameters()))


def median_ms(work: Work, cuda: bool) -> float:
    calls, clock = (20, time.perf_counter) if cuda else (1, time.process_time)
    times = []
    for _ in range(2 + 7):
        start = clock()
        for _ in range(calls):
            work()
        if cuda:
            torch.cuda.synchronize()
        times.append((clock() - start) / calls)
    return 1e3 * statistics.median(times[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="what `cargo bench -p ferrofuse-nn --no-run` builds")
    parser.add_argument("programs", nargs="*", metavar="NAME:BATCH")
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    layouts = [torch.channels_last] if args.cuda else [torch.channels_last, torch.contiguous_format]
    if args.cuda:
        torch.set_default_device("cuda")
        torch.set_default_dtype(torch.bfloat16)
        torch.backends.cudnn.benchmark = True
    environment = os.environ | {"FERROFUSE_DEVICE": "cuda" if args.cuda else "cpu"}

    report = {}
    for program in args.programs or (ON_CUDA if args.cuda else ON_CPU):
        name, batch = program.split(":")
        if name in {"minilm", "gpt2"}:
            peers = [on_tokens(name, int(batch))]
        elif name == "lstm_gradient":
            peers = [lstm_gradient(int(batch))]
        else:
            peers = [on_images(name, int(batch), each) for each in layouts]
        ours, theirs = [], []
        for _ in range(args.rounds):
            ours.append(json.loads(subprocess.check_output([args.binary.resolve(), name, batch], env=environment)))
            theirs.append(min(median_ms(work, args.cuda) for work in peers))
        own, peer = statistics.median(run["ms"] for run in ours), statistics.median(theirs)
        print(f"{program}: {own:.3f} ms in {ours[0]['kernels']} kernels, PyTorch {peer:.3f} ms: {peer / own:.2f} times")
        report[program] = {"ms": own, "peer_ms": peer}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
