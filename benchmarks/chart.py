"""The README's chart, from the results of `benchmarks.grouped_gemm`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.routing import MODELS, TOKENS

_BARS = {"numbafp4": "#1565c0", "Humming": "#9e9e9e", "triton_kernels": "#e0b060"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("results/grouped_gemm.json"))
    parser.add_argument("--out", type=Path, default=Path("docs/grouped-gemm.png"))
    options = parser.parse_args()
    record = json.loads(options.json.read_text())
    figure, axes = plt.subplots(2, 2, figsize=(9, 4.6), layout="constrained", sharex=True, sharey=True)
    for ax, layer in zip(axes.flat, MODELS["gpt-oss"], strict=True):
        wanted = ("uniform", layer.experts, layer.n)
        cases = [case for case in record["cases"] if (case["routing"], case["experts"], case["n"]) == wanted]
        best = np.array([case["speed_up"] * case["microseconds"]["numbafp4"] for case in cases])
        for place, (name, colour) in enumerate(_BARS.items()):
            speeds = best / [case["microseconds"][name] for case in cases]
            ax.bar(np.arange(len(cases)) + 0.27 * (place - 1), speeds, 0.27, color=colour, label=name)
        ax.axhline(1, color="black", linewidth=0.6)
        ax.set_xticks(range(len(TOKENS)), map(str, TOKENS))
        ax.set_title(f"{layer.experts} experts of {layer.n} x {layer.k}", fontsize=10)
    figure.supxlabel(f"tokens ({record['gpu']})", fontsize=10)
    figure.supylabel("speed, relative to the faster peer", fontsize=10)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
