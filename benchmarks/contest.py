"""Timing every contender on the same products, and summing up how they compare."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from benchmarks.gemm_cases import Case, copies_needed, random_weights
from benchmarks.gemm_peers import IN_FP8, Contender
from benchmarks.gpu_timing import microseconds
from benchmarks.report import print_ratios, print_row
from benchmarks.routing import Layer

_WIDTHS = (8, 4, 6, 6, 6)
# A few tokens read few experts. Past this many times the usual copies, calls move to other experts.
_COPIES = 2


class Contest:
    def __init__(self, contenders: dict[str, Contender], skipped: Iterable[str] = ()) -> None:
        self.contenders, self.in_fp8 = contenders, contenders is IN_FP8
        self.skipped = dict.fromkeys(skipped, "as asked")
        print_row("routing", "E", "N", "K", "T", *contenders, "speed-up", widths=_WIDTHS, width=14)

    def measure(
        self, layer: Layer, token_counts: Sequence[int], routings: Sequence[str] = ("uniform",)
    ) -> Iterator[dict[str, Any]]:
        weights = {
            format: random_weights(layer, format)
            for format in {each.format for each in self.contenders.values()}
        }
        binders = dict(self._prepared(layer, weights, [layer.top_k * tokens for tokens in token_counts]))
        for routing, tokens in itertools.product(routings, token_counts):
            cases, times = (
                {format: Case(layer, tokens, routing, q, self.in_fp8) for format, q in weights.items()},
                {},
            )
            for name, copies in binders.items():
                _, _, bits, format = self.contenders[name]
                case = cases[format]
                calls = [
                    copies[turn % len(copies)](case.x, case.counts.roll(turn // len(copies)), case.out)
                    for turn in range(copies_needed(layer, case.busy_experts, bits))
                ]
                case.check(name, calls[0])
                times[name] = microseconds(calls)
            rivals = [time for name, time in times.items() if self.contenders[name].is_rival]
            speed_up = min(rivals) / times["numbafp4"] if rivals else None
            print_row(
                routing,
                *layer[:3],
                tokens,
                *map(times.get, self.contenders),
                speed_up,
                widths=_WIDTHS,
                width=14,
            )
            yield {
                "routing": routing,
                **layer._asdict(),
                "tokens": tokens,
                "microseconds": times,
                "speed_up": speed_up,
            }
        torch.cuda.empty_cache()

    def _prepared(
        self, layer: Layer, weights: dict[str, Any], row_counts: list[int]
    ) -> Iterator[tuple[str, list]]:
        for name, (prepare, _, bits, format) in self.contenders.items():
            q = weights[format] if layer.experts > 1 else weights[format][0]
            try:
                if name not in self.skipped:
                    count = min(
                        copies_needed(layer, layer.top_k, bits),
                        _COPIES * copies_needed(layer, layer.experts, bits),
                    )
                    yield name, [prepare(q, row_counts) for _ in range(count)]
            except ImportError as error:
                self.skipped[name] = str(error)
                print(f"skipping {name}: {error}")


def summary(label: str, cases: list[dict[str, Any]]) -> dict[str, float]:
    """Print the speed-ups, and what our other contenders cost. Return the former."""
    times = [case["microseconds"] for case in cases]
    for name in ("invariant", "nvfp4"):
        print_ratios(
            f"{label}, time of {name}", [each[name] / each["numbafp4"] for each in times if name in each]
        )
    return print_ratios(f"{label}, speed-up", [case["speed_up"] for case in cases if case["speed_up"]])
