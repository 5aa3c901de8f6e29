"""Writes the expected results of the op tests, by running the NumPy or PyTorch expression of each `case!`.

A section of the fixture starts with `= EXPRESSION`. Each line in it is `VARIANT KIND SHAPE VALUES...`, where the kind
is NumPy's (`b`, `i` or `f`). The inputs are sections too, under their names. Derivatives are central differences.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

Array: TypeAlias = np.ndarray[Any, Any]
Inputs = dict[str, Array]

TESTS = Path(__file__).resolve().parent.parent / "crates/ferrofuse/tests/array/ops"
CASE = re.compile(r'case!\(\s*([A-Z]+),\s*"(.*?)",\s*\|(.*?)\|', re.DOTALL)
VARIANTS = {
    "FLOATS": ["float"],
    "SINGLE": ["float"],
    "INTEGERS": ["signed", "unsigned"],
    "BITS": ["signed", "unsigned", "bool"],
    "NUMBERS": ["float", "signed", "unsigned"],
    "ALL": ["float", "signed", "unsigned", "bool"],
}
# Axes of this size become empty in the variant `empty`.
EMPTIED = 3
SPECIAL = [0, 1, -1, 0.5, 2, np.inf, -np.inf, np.nan, 2.0**-30, -(2.0**-30), 89, -89, 2.0**70, -(2.0**70), 1 - 2.0**-22]
SHAPES = {
    "x": (3, 5),
    "y": (5,),
    "unit": (3, 5),
    "positive": (3, 5),
    "above_one": (3, 5),
    "a": (2, 3, 5),
    "b": (2, 3, 5),
    "c": (3, 1),
    "m": (3, 5),
    "n": (5, 3),
    "v": (5,),
    "square": (5, 5),
    "stacked": (2, 1, 5, 2),
    "signal": (3, 7, 2),
    "taps": (2, 2, 2),
    "thin_taps": (4, 3, 1),
    "image": (1, 4, 5, 4),
    "kernel": (2, 2, 3, 4),
    "half_kernel": (4, 2, 1, 2),
    "thin_kernel": (4, 2, 2, 1),
    "volume": (1, 2, 3, 2, 2),
    "cube": (2, 2, 2, 1, 2),
}
INDICES = {
    "i": [[4, -1], [0, 2]],
    "j": [1, -2],
    "each": [[1, 4], [-1, 0], [2, 2]],
    "start": 1,
}


def float_input(name: str, rng: np.random.Generator) -> Array:
    """Distinct values that every float type holds exactly, away from the kinks at whole numbers."""
    size = int(np.prod(SHAPES[name]))
    low, high = {"unit": (-64, 64), "positive": (16, 256), "above_one": (80, 256)}.get(name, (-256, 256))
    return rng.choice(np.arange(low + 1, high, 2), size, replace=False).reshape(SHAPES[name]) / 64


def emptied(array: Array) -> Array:
    return array[tuple(slice(0 if size == EMPTIED else None) for size in array.shape)]


def make_inputs() -> dict[str, Inputs]:
    """For each input, its value in each variant."""
    inputs: dict[str, Inputs] = {}
    for seed, name in enumerate(SHAPES):
        floats = float_input(name, np.random.default_rng(seed + 100))
        whole = np.round(3 * floats).astype(np.int64)
        inputs[name] = {"float": floats, "signed": whole, "unsigned": abs(whole), "bool": floats > 0}
        inputs[name]["empty"] = emptied(floats)
    for name in ["x", "unit", "positive", "above_one"]:
        inputs[name]["special"] = np.reshape(SPECIAL, (3, 5))
    inputs["y"]["special"] = np.reshape(SPECIAL, (15, 1, 1))
    for name, indices in INDICES.items():
        inputs[name] = {"indices": np.array(indices), "empty": emptied(np.array(indices))}
    return inputs


def assign(array: Array, where: Any, values: Any) -> Array:
    """A copy after `array[where] = values`."""
    array = array.copy()
    array[where] = values
    return array


def at(ufunc: np.ufunc, array: Array, where: Any, values: Any) -> Array:
    """A copy after `ufunc.at`."""
    array = array.copy()
    ufunc.at(array, where, values)
    return array


def conv(array: Array, weight: Array, **options: Any) -> torch.Tensor:
    """PyTorch's convolution with the channels last."""
    function = getattr(torch, f"conv{array.ndim - 2}d")
    return function(torch.tensor(array).movedim(-1, 1), torch.tensor(weight).movedim(-1, 1), **options).movedim(1, -1)


def transposed(array: Array, weight: Array, groups: int = 1, **options: Any) -> torch.Tensor:
    """PyTorch's transposed convolution with the channels last, and a weight whose outputs come first."""
    function = getattr(torch, f"conv_transpose{array.ndim - 2}d")
    stored = torch.tensor(weight).unflatten(0, (groups, -1)).movedim(-1, 1).flatten(0, 1)
    output: torch.Tensor = function(torch.tensor(array).movedim(-1, 1), stored, groups=groups, **options)
    return output.movedim(1, -1)


def z(real: Array, imag: Array) -> Array:
    return np.asarray(real + 1j * imag)


def pairs(array: Any) -> Array:
    """Complex numbers as real ones, along a new last axis."""
    return np.stack([np.real(array), np.imag(array)], -1)


def gram(array: Array) -> Array:
    """Hermitian positive definite matrices, far from singular."""
    return np.asarray(array @ array.conj().mT / 8 + np.eye(array.shape[-2]))


def skewed(array: Array) -> Array:
    """Square matrices that are neither symmetric nor near singular, and whose rows elimination exchanges."""
    return np.flip(gram(array) + array[..., :3] / 8, -2)


def joined(arrays: Any) -> Array:
    return np.concatenate([np.asarray(array).ravel() for array in arrays])


def leading(u: Array, s: Array, vt: Array) -> Array:
    """A function of two singular triples that does not depend on their signs."""
    return np.asarray(u[:, :2] * np.sqrt(s[:2]) @ vt[:2])


def weighted(values: Array, vectors: Array) -> Array:
    """A function of eigenvectors that depends neither on their signs nor on their order."""
    return np.asarray((abs(vectors) ** 2 * values).sum(-1))


def evaluate(expression: str, inputs: Inputs) -> Array:
    names = {"np": np, "la": np.linalg, "s": np.s_, "torch": torch, "t": torch.tensor}
    helpers = [assign, at, conv, transposed, z, pairs, gram, skewed, joined, leading, weighted]
    return np.asarray(eval(expression, names | {helper.__name__: helper for helper in helpers} | inputs))


def wave(shape: tuple[int, ...], phase: int) -> Array:
    """The directions and weights of the derivatives, which the tests compute too."""
    return np.cos(3 * np.arange(np.prod(shape)) + phase).reshape(shape)


def difference(function: Callable[[float], Array], step: float) -> Array:
    """The derivative at 0."""
    return (function(step) - function(-step)) / (2 * step)


def derivatives(expression: str, inputs: Inputs) -> Iterator[tuple[str, Array]]:
    """The derivative along a direction, the gradient of a weighted sum, and that gradient's derivative."""
    names = [name for name in inputs if name not in INDICES]
    ends = np.cumsum([inputs[name].size for name in names])
    point = np.concatenate([inputs[name].ravel() for name in names])
    direction = np.concatenate([wave(inputs[name].shape, list(inputs).index(name)).ravel() for name in names])

    def function(point: Array) -> Array:
        parts = zip(names, np.split(point, ends[:-1]), strict=True)
        return evaluate(expression, inputs | {name: part.reshape(inputs[name].shape) for name, part in parts})

    def partial(point: Array, axis: Array) -> Array:
        change = difference(lambda step: function(point + step * axis), 1e-4)
        return np.asarray(np.sum(change * wave(change.shape, 9)))

    def gradient(point: Array) -> Array:
        return np.array([partial(point, axis) for axis in np.eye(point.size)])

    yield "tangent", difference(lambda step: function(point + step * direction), 1e-5)
    yield "gradient", gradient(point)
    yield "curvature", difference(lambda step: gradient(point + step * direction), 1e-4)


def line(variant: str, array: Array, digits: int = 17) -> str:
    kind = array.dtype.kind.replace("u", "i")
    values = (f"{value:.{digits}g}" if kind == "f" else str(int(value)) for value in array.flat)
    return " ".join([variant, kind, str(list(array.shape)).replace(" ", ""), *values])


def section(types: str, expression: str, inputs: dict[str, Inputs]) -> Iterator[str]:
    """The lines for one case. A variant that the reference turns down has none."""

    def arguments(variant: str) -> Inputs:
        return {name: values[variant if variant in values else "indices"] for name, values in inputs.items()}

    for variant in VARIANTS[types]:
        yield line(variant, evaluate(expression, arguments(variant)), 14)
    if "float" not in VARIANTS[types]:
        return
    if all("special" in values for values in inputs.values()):
        yield line("special", evaluate(expression, arguments("special")), 14)
    if evaluate(expression, arguments("float")).dtype.kind == "f":
        for variant, values in derivatives(expression, arguments("float")):
            yield line(variant, np.round(values, 5) + 0, 6)
    try:
        yield line("empty", evaluate(expression, arguments("empty")), 7)
    except (ValueError, IndexError, RuntimeError):
        return


def main() -> None:
    np.seterr(all="ignore")
    torch.set_num_threads(1)
    inputs = make_inputs()
    sections = {name: [line(*variant) for variant in values.items()] for name, values in inputs.items()}
    for path in sorted(TESTS.glob("*.rs")):
        for types, expression, names in CASE.findall(path.read_text()):
            used = {name: inputs[name] for name in names.split(", ")}
            sections.setdefault(expression, list(section(types, expression, used)))
    text = "".join(f"= {title}\n" + "".join(f"{row}\n" for row in rows) for title, rows in sections.items())
    (TESTS / "expected.txt").write_text(text)


if __name__ == "__main__":
    main()
