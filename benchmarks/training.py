"""Training on a GPU, beside bfloat16: one layer in each recipe, or a LoRA step on GPT-OSS-20B's shapes."""

import argparse
import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import numbafp4.torch as nft
import numbafp4_reference as reference
from benchmarks.gpu_timing import eager_microseconds, microseconds
from benchmarks.report import print_row, versions, write_json

WIDTH, TOKENS = 4096, 8192
_ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
# PEFT copies bfloat16 experts to adapt them, and all 24 layers would not fit.
_LORA_CASES = {"attention": (24, _ATTENTION), "and experts": (6, _ATTENTION | _EXPERTS)}


def _nvfp4(x: Tensor, height: int = 1, is_stochastic: bool = False) -> tuple[Tensor, Tensor]:
    """Return codes times block scales, in bfloat16, and the global scale."""
    blocks = x.float().unflatten(1, (-1, 16)).unflatten(0, (-1, height))
    outer = x.abs().amax().float() / (6 * 448)
    scales = (blocks.abs().amax((1, 3), keepdim=True) / (6 * outer)).to(torch.float8_e4m3fn).float()
    scaled = (blocks / (scales * outer).clamp(min=1e-30)).clamp(-6, 6)
    step = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    steps = (scaled / step + torch.rand_like(scaled)).floor() if is_stochastic else (scaled / step).round()
    return (steps * step * scales).bfloat16().reshape(x.shape), outer


def _product(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> Tensor:
    return a[0] @ b[0].T * (a[1] * b[1])


def plain_recipe(x: Tensor, w: Tensor, dy: Tensor, hadamard: Tensor) -> tuple[Tensor, ...]:
    """Return the three products of the NVFP4 recipe, in PyTorch alone."""
    weights, outer = _nvfp4(w, 16)
    dy_t, x_t = ((values.T.reshape(-1, 16) @ hadamard).view(values.T.shape) for values in (dy, x))
    return (
        _product(_nvfp4(x), (weights, outer)),
        _product(_nvfp4(dy, is_stochastic=True), (weights.T, outer)),
        _product(_nvfp4(dy_t, is_stochastic=True), _nvfp4(x_t)),
    )


def _three_products(layer: torch.nn.Linear, x: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    x = x.detach().requires_grad_()
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight), dy)


def layer_steps() -> dict[str, Callable[[], tuple[Tensor, ...]]]:
    plain = torch.nn.Linear(WIDTH, WIDTH, bias=False, device="cuda", dtype=torch.bfloat16)
    x, dy = torch.randn(2, TOKENS, WIDTH, device="cuda", dtype=torch.bfloat16)
    steps = {"bfloat16": functools.partial(_three_products, plain, x, dy)}
    for name in ("nvfp4", "mxfp4", "mxfp8", "fp8"):
        nft.convert_for_training(model := torch.nn.Sequential(copy.deepcopy(plain)), name)
        steps[name] = functools.partial(_three_products, model[0], x, dy)
    hadamard = torch.tensor(reference.rotate(torch.eye(16).numpy())).to(x)
    steps["nvfp4, compiled"] = functools.partial(
        torch.compile(plain_recipe), x, plain.weight.detach(), dy, hadamard
    )
    return steps


def one_layer() -> Iterator[dict[str, Any]]:
    steps = layer_steps()
    exact, base = steps["bfloat16"](), None
    for name, step in steps.items():
        error = max(float((a - b).norm() / b.norm()) for a, b in zip(step(), exact, strict=True))
        assert error < 0.3, f"{name} is wrong by {error}"
        times = microseconds([step]), eager_microseconds(step)
        base = base or times
        ratios = {"graph ratio": times[0] / base[0], "eager ratio": times[1] / base[1]}
        yield {"recipe": name, "error": error, "graph us": times[0], "eager us": times[1], **ratios}


def _lora_step(format: str | None, layers: int, targets: dict[str, Any]) -> dict[str, Any]:
    import peft
    import transformers

    from benchmarks.models import SHAPES, seconds

    _, kind, settings = SHAPES["gpt-oss-20b"]
    with torch.device("cuda"):
        config, tokens = kind(num_hidden_layers=layers, **settings), torch.randint(100_000, (4, 512))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if format:
        nft.quantize_model(model, format)
    gigabytes, model = (
        model.get_memory_footprint() / 1e9,
        peft.get_peft_model(model, peft.LoraConfig(**targets)),
    )
    optimizer = torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad])

    def step() -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"format": format or "bfloat16", "weights GB": gigabytes, "step ms": 1e3 * seconds(step)}


def lora() -> Iterator[dict[str, Any]]:
    for name, (layers, targets) in _LORA_CASES.items():
        for format in (None, "mxfp4"):
            yield {"adapted": name, "layers": layers, **_lora_step(format, layers, copy.deepcopy(targets))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true", help="time whole steps of 4 x 512 tokens instead")
    parser.add_argument("--json", type=Path, default=Path("results/training.json"))
    options, cases = parser.parse_args(), []
    torch.manual_seed(0)
    for case in lora() if options.lora else one_layer():
        if not cases:
            print_row(*case, width=16)
        print_row(*case.values(), width=16)
        cases.append(case)
    record = {"gpu": torch.cuda.get_device_name(), "versions": versions("torch", "transformers", "peft")}
    write_json(options.json, record | {"cases": cases})


if __name__ == "__main__":
    main()
