"""Whole models beside the same ones in bfloat16: a real one on the CPU, or real shapes on a GPU."""

import argparse
import functools
import gc
import math
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import numbafp4.torch as nft
import numbafp4.transformers as nfh
from benchmarks.checkpoints import MODEL, seconds_and_megabytes, text_windows
from benchmarks.report import print_row, versions, write_json

_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
# Each one's layers, its config's class, and the settings that differ from that class's own.
SHAPES: dict[str, tuple[int, Callable[..., Any], dict[str, Any]]] = {
    "qwen3-8b": (
        36,
        transformers.Qwen3Config,
        _QWEN3 | {"intermediate_size": 12288, "num_key_value_heads": 8},
    ),
    "qwen3-30b-a3b": (48, transformers.Qwen3MoeConfig, _QWEN3 | {"num_key_value_heads": 4}),
    "gpt-oss-20b": (24, transformers.GptOssConfig, {"num_local_experts": 32}),
}
_NEW_TOKENS, _EAGER_TOKENS, _PREFILL, _TURNS = 64, 16, 4096, 15


def seconds(work: Callable[[], object]) -> float:
    """Return the best of three runs, after two that compile and capture."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[2:])


def generate(model: Any, tokens: int = _NEW_TOKENS, **options: Any) -> None:
    prompt = torch.arange(100, 120, device=model.device)[None]
    model.generate(prompt, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens, **options)


def tokens_a_second(model: Any, tokens: int, **options: Any) -> float:
    return tokens / seconds(lambda: generate(model, tokens, **options))


def speeds_in_turns(models: list[Any]) -> list[float]:
    """Return each one's median tokens a second. They take turns, since shared cores change speed."""
    turns = [
        [timeit.timeit(functools.partial(generate, model), number=1) for model in models]
        for _ in range(_TURNS)
    ]
    return [_NEW_TOKENS / statistics.median(times) for times in zip(*turns, strict=True)]


@torch.no_grad()
def perplexity(model: Any) -> float:
    windows = text_windows(MODEL)
    return math.exp(sum(model(window, labels=window).loss.item() for window in windows) / len(windows))


def on_the_cpu() -> Iterator[dict[str, Any]]:
    formats, stock = (None, "mxfp8", "nvfp4", "mxfp4"), transformers.AutoModelForCausalLM
    models = [
        nfh.from_pretrained(MODEL, format=format) if format else stock.from_pretrained(MODEL)
        for format in formats
    ]
    for format, model, speed in zip(formats, models, speeds_in_turns(models), strict=True):
        figures = {"format": format or "bfloat16", "MB": model.get_memory_footprint() / 1e6, "peak MB": None}
        if format:
            work = f"nfh.from_pretrained({MODEL!r}, format={format!r})"
            _, figures["peak MB"] = seconds_and_megabytes(
                f"import numbafp4.transformers as nfh; {_WARM}", work
            )
        yield figures | {"tokens/s": speed, "perplexity": perplexity(model.to(torch.float32))}


# What any model needs, whatever its size: its code, and the compiled loops.
_WARM = (
    "import transformers.models.llama.modeling_llama, numbafp4 as nf, numpy as np; "
    "nf.warm_up(nf.quantize(np.ones((4, 64), 'bfloat16'), 'nvfp4'))"
)


def prefill_milliseconds(model: Any) -> float:
    """GPT-OSS's default attention holds every score, and would take nine tenths of the time."""
    prompt, usual = torch.randint(1000, (1, _PREFILL), device=model.device), model.config._attn_implementation
    model.set_attn_implementation("flex_attention" if usual == "eager" else usual)
    taken = seconds(lambda: model(prompt, logits_to_keep=1))
    model.set_attn_implementation(usual)
    return 1e3 * taken


def figures_of(model: Any) -> dict[str, float | None]:
    whole, first = (
        seconds(functools.partial(generate, model, tokens, cache_implementation="static"))
        for tokens in (_NEW_TOKENS, 1)
    )
    figures: dict[str, float | None] = {
        "graph tokens/s": _NEW_TOKENS / whole,
        "after the first": (_NEW_TOKENS - 1) / (whole - first),
        "eager tokens/s": tokens_a_second(model, _EAGER_TOKENS),
        "prefill ms": prefill_milliseconds(model),
    }
    layers = [module for module in model.modules() if isinstance(module, nft.Linear | nft.Experts)]
    for layer in layers:
        layer.compute_dtype = torch.float8_e4m3fn
    return figures | {"in e4m3": prefill_milliseconds(model) if layers else None}


@torch.no_grad()
def on_a_gpu(name: str, share: float) -> Iterator[dict[str, Any]]:
    layers, kind, settings = SHAPES[name]
    for format in (None, "mxfp4", "nvfp4"):
        with torch.device("cuda"):
            config = kind(num_hidden_layers=round(layers * share), **settings)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        if format:
            nft.quantize_model(model, format)
        yield {"model": name, "format": format or "bfloat16", **figures_of(model)}
        del model
        torch.compiler.reset()
        gc.collect()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", choices=SHAPES, nargs="+", help="these shapes, with random weights")
    parser.add_argument("--share", type=float, default=1.0, help="of their layers")
    parser.add_argument("--json", type=Path, default=Path("results/models.json"))
    options, cases = parser.parse_args(), []
    for case in (
        (case for name in options.gpu for case in on_a_gpu(name, options.share))
        if options.gpu
        else on_the_cpu()
    ):
        if not cases:
            print_row(*case, width=18)
        print_row(*case.values(), width=18)
        cases.append(case)
    write_json(options.json, {"versions": versions("torch", "transformers"), "cases": cases})


if __name__ == "__main__":
    main()
