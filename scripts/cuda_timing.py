"""What the PyTorch peers share: random inputs, rotation, and device time without the host's overhead."""

import statistics
from collections.abc import Callable

import torch


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=dtype)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = x.float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def capture(step: Callable[[], object], calls: int) -> torch.cuda.CUDAGraph:
    # PyTorch wants the calls that compile and allocate to run on a side stream first.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            step()
    return graph


def graph_seconds(step: Callable[[], object], calls: int = 1, replays: int = 20) -> float:
    """The median time of one call of `step`, replayed from a CUDA graph."""
    graph, times = capture(step, calls), []
    for _ in range(replays):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / calls)
    return float(statistics.median(times))
