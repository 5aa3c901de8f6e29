"""Writes what PyTorch's optimizers, layers, activations and losses give, for ferrofuse-nn's tests."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from lion_pytorch import Lion
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

FIXTURE = Path(__file__).resolve().parent.parent / "crates/ferrofuse-nn/tests/fixtures/pytorch.safetensors"
STEPS = 20

Tensors = dict[str, Tensor]


class MuonAndAdamW:
    """Muon for the matrices, iterating in float32 where PyTorch takes bfloat16, and AdamW for the rest."""

    def __init__(self, parameters: Iterable[Tensor], rate: float, **settings: Any) -> None:
        parameters = list(parameters)
        self.muon = torch.optim.Muon([p for p in parameters if p.ndim == 2], rate, **settings)
        self.adamw = torch.optim.AdamW([p for p in parameters if p.ndim != 2], rate)

    def step(self) -> None:
        with mock.patch.object(Tensor, "bfloat16", Tensor.clone):
            self.muon.step()
        self.adamw.step()


OPTIMIZERS: dict[str, Callable[[Any], Any]] = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1),
    "momentum": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01),
    "nesterov": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True),
    "adam": lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.01),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01),
    "scheduled": lambda p: torch.optim.AdamW(p, 0.02, betas=(0.8, 0.95), eps=1e-6, weight_decay=0.1),
    "rms_prop": lambda p: torch.optim.RMSprop(p, 0.01),
    "centered": lambda p: torch.optim.RMSprop(p, 0.002, 0.9, 1e-6, weight_decay=0.01, momentum=0.5, centered=True),
    "lion": lambda p: Lion(p, 0.01, weight_decay=0.1),
    "adafactor": lambda p: torch.optim.Adafactor(p, 0.3, weight_decay=0.01),
    "muon": lambda p: MuonAndAdamW(p, 0.002),
    "muon_as_adamw": lambda p: MuonAndAdamW(p, 0.002, nesterov=False, adjust_lr_fn="match_rms_adamw"),
    "set": lambda p: torch.optim.Adam(p, 0.02),
}
SCHEDULES: dict[str, Callable[[Any], Any]] = {
    "scheduled": lambda optimizer: transformers.get_cosine_schedule_with_warmup(optimizer, 4, STEPS),
    "set": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5),
}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    name: getattr(functional, name)
    for name in ["relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "softplus", "mish", "hardswish", "glu"]
} | {"gelu_tanh": lambda x: functional.gelu(x, approximate="tanh")}


def named(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor.detach().clone().contiguous() for name, tensor in tensors.items()}


def optimizers() -> Tensors:
    """Trains two layers from one start with each optimizer. Two follow a schedule, and one of those clips."""
    x, y = torch.randn(8, 4), torch.randint(3, (8,))
    model = nn.ModuleList([nn.Linear(4, 5), nn.Linear(5, 3)])
    start = named("start", model.state_dict())
    found = start | named("batch", {"x": x, "y": y.int()})
    for name, make in OPTIMIZERS.items():
        model.load_state_dict({key.removeprefix("start."): value for key, value in start.items()})
        optimizer, losses = make(model.parameters()), []
        schedule = SCHEDULES[name](optimizer) if name in SCHEDULES else None
        for _ in range(STEPS):
            model.zero_grad()
            losses.append(functional.cross_entropy(model[1](model[0](x).tanh()), y))
            losses[-1].backward()
            if name == "scheduled":
                nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            if schedule:
                schedule.step()
        found |= named(f"{name}.end", model.state_dict()) | named(name, {"losses": torch.stack(losses)})
    return found


def case(name: str, f: Callable[[Tensor], Tensor], x: Tensor) -> Tensors:
    """The input, the output, a cotangent and the gradient that it gives."""
    x = x.clone().requires_grad_()
    y = f(x)
    cotangent = torch.randn_like(y)
    return named(name, {"x": x, "y": y, "cotangent": cotangent, "gradient": torch.autograd.grad(y, x, cotangent)[0]})


def layer(name: str, module: nn.Module, shape: tuple[int, ...], channels_first: bool = True) -> Tensors:
    """A case with random parameters, and with channels last in its input and weights, as ferrofuse has them."""
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    f = (lambda x: module(x.movedim(-1, 1)).movedim(1, -1)) if channels_first else module
    found = case(name, f, torch.randn(shape))
    state = {key: value for key, value in module.state_dict().items() if value.is_floating_point()}
    return found | named(f"{name}.module", {key: w.movedim(1, -1) if w.ndim > 2 else w for key, w in state.items()})


def layers() -> Tensors:
    found = layer("conv1d", nn.Conv1d(4, 6, 3, stride=2, padding=1, groups=2), (2, 7, 4))
    found |= layer("conv2d", nn.Conv2d(2, 3, (2, 3), padding=(0, 1), dilation=(2, 1)), (1, 4, 4, 2))
    found |= layer("max_pool", nn.MaxPool2d(3, 2, 1), (1, 5, 6, 2))
    found |= layer("mean_pool", nn.AvgPool2d((2, 3), padding=(1, 1)), (1, 5, 6, 2))
    found |= layer("layer_norm", nn.LayerNorm(5), (3, 5), channels_first=False)
    found |= layer("group_norm", nn.GroupNorm(2, 6), (2, 3, 6))
    found |= layer("instance_norm", nn.InstanceNorm2d(3, affine=True), (2, 3, 2, 3))
    found |= layer("plain_instance_norm", nn.InstanceNorm1d(3), (2, 4, 3))
    batch_norm = nn.BatchNorm1d(3)
    found |= layer("batch_norm", batch_norm, (2, 4, 3))
    found |= layer("batch_norm_after", batch_norm.eval(), (2, 4, 3))

    attention = nn.MultiheadAttention(8, 2, bias=False, batch_first=True)
    future = torch.ones(5, 5, dtype=torch.bool).triu(1)
    found |= case("attention", lambda x: attention(x, x, x, attn_mask=future)[0], torch.randn(2, 5, 8))
    weights = zip(["q", "k", "v", "out"], [*attention.in_proj_weight.chunk(3), attention.out_proj.weight], strict=True)
    return found | named("attention.module", {f"{name}_proj.weight": weight for name, weight in weights})


def recurrent(name: str, network: nn.RNNBase) -> Tensors:
    """The outputs and the last state from a given state, and the gradient of the sum of their squares."""
    passes = network.num_layers * (1 + network.bidirectional)
    inputs = {"x": torch.randn(2, 5, network.input_size)}
    inputs |= {part: torch.randn(passes, 2, network.hidden_size) for part in ("hc" if network.mode == "LSTM" else "h")}
    x, *state = (value.requires_grad_() for value in inputs.values())
    y, last = network(x, tuple(state) if len(state) > 1 else state[0])
    last = torch.stack(last if len(state) > 1 else [last])
    (y.square().sum() + last.square().sum()).backward()
    gradients = {key: value.grad for key, value in (inputs | dict(network.named_parameters())).items()}
    found = named(name, inputs | {"y": y, "last": last}) | named(f"{name}.gradient", gradients)
    return found | named(f"{name}.module", network.state_dict())


def recurrent_networks() -> Tensors:
    found = recurrent("rnn", nn.RNN(3, 4, batch_first=True))
    found |= recurrent("relu_rnn", nn.RNN(3, 4, nonlinearity="relu", bias=False, batch_first=True))
    found |= recurrent("gru", nn.GRU(3, 4, num_layers=2, batch_first=True))
    return found | recurrent("lstm", nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True))


def pretrained() -> Tensors:
    """A network as PyTorch saves it. Its convolution has the same shape with channels first and last."""
    network = nn.ModuleDict(
        {
            "stem": nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Conv2d(4, 4, 1)),
            "attention": nn.MultiheadAttention(4, 2, batch_first=True),
        }
    )
    network["stem"](torch.randn(2, 3, 4, 4))
    nn.init.normal_(network["attention"].in_proj_bias)

    def forward(x: Tensor) -> Tensor:
        tokens = network.eval()["stem"](x.movedim(-1, 1)).flatten(2).mT
        return network["attention"](tokens, tokens, tokens)[0]

    return case("pretrained", forward, torch.randn(1, 4, 5, 3)) | named("pretrained.file", network.state_dict())


def functions() -> Tensors:
    found: Tensors = {}
    for name, activation in ACTIVATIONS.items():
        found |= case(name, activation, torch.tensor([-100.0, -4.0, -0.5, 0.0, 0.3, 2.0, 7.0, 100.0]))
    other, classes = torch.rand(4, 5), torch.tensor([4, -100, 0, 2])
    losses: dict[str, Callable[[Tensor], Tensor]] = {
        "mse": lambda x: functional.mse_loss(x, other),
        "l1": lambda x: functional.l1_loss(x, other, reduction="sum"),
        "binary": lambda x: functional.binary_cross_entropy_with_logits(x, other, reduction="none"),
        "kl": lambda x: functional.kl_div(x.log_softmax(-1), other.softmax(-1), reduction="batchmean"),
        "cross_entropy": lambda x: functional.cross_entropy(x, classes, label_smoothing=0.1),
        "soft": lambda x: functional.cross_entropy(x, other.softmax(-1), label_smoothing=0.1),
        "huber": lambda x: functional.huber_loss(x, other, delta=1.5),
        "cosine": lambda x: 1 - functional.cosine_similarity(x, other),
        "cosine_embedding": lambda x: functional.cosine_embedding_loss(x, other, classes.gt(0) * 2 - 1, margin=-0.2),
    }
    for name, loss in losses.items():
        found |= case(name, loss, torch.randn(4, 5) * 3)
    return found | named("targets", {"floats": other, "classes": classes.int()})


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    FIXTURE.parent.mkdir(parents=True, exist_ok=True)
    save_file(optimizers() | layers() | functions() | pretrained() | recurrent_networks(), FIXTURE)


if __name__ == "__main__":
    main()
