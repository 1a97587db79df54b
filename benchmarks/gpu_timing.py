"""Timing GPU work the same way for every library."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

_REPLAYS = 7
_MOST_CALLS = 24
_GRAPH_MICROSECONDS = 6000
# After seconds at full power the clocks fall by 15%, so every timing is a short burst after a rest.
_REST_SECONDS = 0.1


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """Return the median time of a call, over replays of a CUDA graph that goes round `calls`.

    Each call should read its own copy of the data, so that none finds it in L2.
    """
    for call in calls:
        call()
    estimate = _elapsed(calls[0], 1)[0]
    rounds = max(1, min(_MOST_CALLS, int(_GRAPH_MICROSECONDS / estimate)) // len(calls))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for call in list(calls) * rounds:
            call()
        graph.capture_end()
    time.sleep(_REST_SECONDS)
    graph.replay()
    return statistics.median(_elapsed(graph.replay, _REPLAYS)) / (rounds * len(calls))


def eager_microseconds(call: Callable[[], object]) -> float:
    """Return the median time of a call in a burst with no graph, where a slow host would show."""
    time.sleep(_REST_SECONDS)
    return statistics.median(_elapsed(call, _REPLAYS))


def _elapsed(work: Callable[[], object], times: int) -> list[float]:
    events = [
        (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(times)
    ]
    for start, end in events:
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in events]
