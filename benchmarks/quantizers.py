"""Each way of quantising SmolLM2, by time and KL divergence on unseen text. Or the search on a GPU."""

import argparse
import copy
import functools
import importlib.util
import inspect
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import numbafp4 as nf
import numbafp4.torch as nft
import numbafp4_reference as reference
from benchmarks.checkpoints import MODEL, WINDOW, text_windows
from benchmarks.gpu_timing import microseconds
from benchmarks.report import print_row, versions, write_json
from numbafp4.transformers.text import scores

_UNSEEN_WINDOWS = 3


def unseen_text() -> list[torch.Tensor]:
    """Return the docstrings of some of Python's modules, which are not in the calibration text."""
    names = ("random", "statistics", "textwrap", "heapq", "calendar", "difflib", "smtplib", "pickletools")
    text = "\n\n".join(inspect.getdoc(importlib.import_module(name)) or "" for name in names)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    return list(tokens.split(WINDOW, 1))[:_UNSEEN_WINDOWS]


def with_llmcompressor(model: Any, format: str, batches: list[torch.Tensor], observer: str | None) -> None:
    """Run its GPTQ with its own defaults, or with the observer that weights its search."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    scheme = preset_name_to_scheme(f"{format.upper()}A16", ["Linear"])
    if observer:
        scheme.weights.observer = observer
    rows = [batch[0].tolist() for batch in batches]
    oneshot(
        model=model,
        dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": np.ones_like(rows).tolist()}),
        recipe=GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"]),
        max_seq_length=WINDOW,
        num_calibration_samples=len(rows),
    )


def methods(format: str) -> dict[str, Callable[[Any], object]]:
    batches, ours = list(text_windows(MODEL)), functools.partial(nft.quantize_model, format=format)
    theirs = functools.partial(with_llmcompressor, format=format, batches=batches)
    found: dict[str, Any] = {
        "nearest": functools.partial(ours, recipe="even" if format == "mxfp4" else None),
        "plain search": functools.partial(ours, method="search"),
        "search": functools.partial(ours, method="search", calibration=batches),
        "gptq": functools.partial(ours, method="gptq", calibration=batches),
    }
    if importlib.util.find_spec("llmcompressor"):
        found["llmcompressor"] = functools.partial(theirs, observer=None)
        found["llmcompressor imatrix"] = functools.partial(theirs, observer="imatrix_mse")
    return found


def on_a_model(formats: list[str], only: list[str] | None) -> Iterator[dict[str, Any]]:
    original, windows = (
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        unseen_text(),
    )
    for format in formats:
        for name, method in methods(format).items():
            if only is None or name in only:
                model, start = copy.deepcopy(original), time.perf_counter()
                method(model)
                seconds, found = time.perf_counter() - start, scores(original, model, windows)
                figures = {"KL x 1000": 1e3 * found.kl_divergence, "perplexity": found.perplexity}
                yield {
                    "format": format,
                    "method": name,
                    "seconds": seconds,
                    **figures,
                    "from": found.original_perplexity,
                }


def on_a_gpu(formats: list[str]) -> Iterator[dict[str, Any]]:
    x = torch.randn(4096, 4096, device="cuda")
    x[0, 0], weights = 7, x[1].square()
    for format in formats:
        for importance in (None, weights):
            call = functools.partial(nf.quantize, x, format, recipe="search", importance=importance)
            own = None if importance is None else importance.cpu().numpy()
            expected = reference.quantize(x[:16].cpu().numpy(), format, recipe="search", importance=own)
            np.testing.assert_array_equal(call().data[:16].cpu(), expected.data)
            yield {"format": format, "weighted": importance is not None, "microseconds": microseconds([call])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "mxfp4"])
    parser.add_argument("--methods", nargs="+", help="only these")
    parser.add_argument("--gpu", action="store_true", help="time the search of 4096 x 4096 float32")
    parser.add_argument("--json", type=Path, default=Path("results/quantizers.json"))
    options, cases = parser.parse_args(), []
    for case in on_a_gpu(options.formats) if options.gpu else on_a_model(options.formats, options.methods):
        if not cases:
            print_row(*case, width=22)
        print_row(*case.values(), width=22)
        cases.append(case)
    write_json(options.json, {"versions": versions("torch", "transformers", "llmcompressor"), "cases": cases})


if __name__ == "__main__":
    main()
