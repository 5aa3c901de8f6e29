"""Writes what PyTorch's convolution and upsampling layers give, with their weights as PyTorch stores them."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from make_training_fixture import Tensors, case, named

FIXTURE = Path(__file__).resolve().parent.parent / "crates/ferrofuse-nn/tests/fixtures/convolution.safetensors"


def layer(name: str, module: nn.Module, shape: tuple[int, ...]) -> Tensors:
    """A case whose input and output have their channels last."""
    found = case(name, lambda x: module(x.movedim(-1, 1)).movedim(1, -1), torch.randn(shape))
    return found | named(f"{name}.module", module.state_dict())


def main() -> None:
    torch.manual_seed(0)
    found = layer("conv3d", nn.Conv3d(2, 3, (2, 2, 3), stride=(1, 2, 1), padding=(1, 0, 1)), (1, 2, 4, 3, 2))
    found |= layer("transposed1d", nn.ConvTranspose1d(4, 6, 8, stride=4, padding=2, groups=2), (2, 3, 4))
    found |= layer("transposed2d", nn.ConvTranspose2d(3, 3, 3, 2, padding=1, output_padding=(1, 0)), (1, 2, 3, 3))
    found |= layer("transposed3d", nn.ConvTranspose3d(2, 2, 2, stride=2, groups=2, bias=False), (1, 2, 1, 2, 2))
    found |= layer("nearest", nn.Upsample(scale_factor=(2, 1.7)), (1, 2, 7, 2))
    found |= layer("linear", nn.Upsample(scale_factor=2.5, mode="linear"), (2, 5, 2))
    found |= layer("bilinear", nn.Upsample(scale_factor=(2, 1.5), mode="bilinear", align_corners=True), (1, 3, 3, 2))
    found |= layer("trilinear", nn.Upsample(scale_factor=(2, 0.5, 1.5), mode="trilinear"), (1, 2, 4, 3, 1))
    found |= layer("bicubic", nn.Upsample(scale_factor=(1.5, 2), mode="bicubic"), (1, 5, 3, 1))
    aligned = nn.Upsample(scale_factor=(2, 0.3), mode="bicubic", align_corners=True)
    found |= layer("aligned_bicubic", aligned, (1, 4, 4, 1))
    save_file(found, FIXTURE)


if __name__ == "__main__":
    main()
