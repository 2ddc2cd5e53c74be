"""GPU timing that is fair to every contender."""

from __future__ import annotations

import functools
import random
import statistics
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch

Name = TypeVar("Name", bound=Hashable)


def milliseconds(calls: Mapping[Name, Callable[[], Any]], rounds: int = 7, turn_ms: float = 20) -> dict[Name, float]:
    """Medians per call.

    A GPU at its power limit runs slower the hotter the last kernel was. So contenders take turns in a shuffled order,
    and each turn starts with a stretch that is not timed.
    """
    repeats = {name: max(round(turn_ms / min(_elapsed(call, 1), _elapsed(call, 2))), 1) for name, call in calls.items()}
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    names, shuffler = list(calls), random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(names, len(names)):
            _elapsed(calls[name], repeats[name])
            samples[name].append(_elapsed(calls[name], repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


@functools.cache
def capture_stream() -> torch.cuda.Stream:
    """A backward runs on its forward's stream, so to capture one alone, run the forward on this."""
    return torch.cuda.Stream()


def captured(call: Callable[[], Any]) -> Callable[[], None]:
    """`call` as a CUDA graph, which leaves out its host time."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream()):
        call()
        graph.capture_begin()
        try:
            call()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()

    def replay(_owner: Any = call) -> None:
        """A graph holds only addresses. `call` owns what it reads, such as a backward's saved tensors."""
        graph.replay()

    return replay


def _elapsed(call: Callable[[], Any], repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats
