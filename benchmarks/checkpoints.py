"""Opening a large checkpoint, and quantising a real model: time, memory, and perplexity in transformers."""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers

import numbafp4 as nf
from benchmarks.report import print_row, versions, write_json

MODEL, WINDOW, WINDOWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024, 8
# In a process of its own. Linux reports the peak, which a child would otherwise inherit from its parent.
_MEASURED = """
import re, sys, time
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1e3
{set_up}
start, before = time.perf_counter(), peak()
{work}
print(time.perf_counter() - start, peak() - before)
"""


def seconds_and_megabytes(set_up: str, work: str) -> list[float]:
    code = _MEASURED.format(set_up=set_up, work=work)
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    return [float(word) for word in output.split()[-2:]]


def sparse_checkpoint(path: Path) -> None:
    """10 GB of NVFP4, in 1060 weights."""
    parts = {
        "": ("U8", [4096, 2048], 1 << 23),
        "_scale": ("F8_E4M3", [4096, 256], 1 << 20),
        "_scale_2": ("F32", [], 4),
    }
    header, end = {}, 0
    for layer in range(1060):
        for suffix, (dtype, shape, size) in parts.items():
            header[f"{layer}.weight{suffix}"] = {
                "dtype": dtype,
                "shape": shape,
                "data_offsets": [end, end := end + size],
            }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)


def text_windows(model: Path | str) -> torch.Tensor:
    """Return tokens from the start of the language reference that this Python ships."""
    text = "\n".join(topics[name] for name in sorted(topics))[: 8 * WINDOW * WINDOWS]
    tokens = transformers.AutoTokenizer.from_pretrained(model)(text, return_tensors="pt").input_ids
    return tokens[0, : WINDOW * WINDOWS].view(WINDOWS, 1, WINDOW)


@torch.no_grad()
def perplexity(folder: Path) -> float:
    """Sums are float32."""
    windows = text_windows(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model(windows[0, :, :1])  # compressed-tensors decodes at the first call
    state = model.state_dict()
    for name, value in nf.open_checkpoint(folder).items():
        ours = nf.dequantize(value, dtype="bfloat16") if isinstance(value, nf.QuantizedArray) else value
        # It divides by NVFP4's global scale where we multiply, so a tie may round to the other bfloat16.
        tolerance = 2**-7 if getattr(value, "global_scale", None) is not None else 0
        if not np.allclose(state[name].float().numpy(), ours.astype(np.float32), tolerance, 0):
            raise AssertionError(f"transformers has other values for {name}")
    model = transformers.AutoModelForCausalLM.from_config(model.config, dtype=torch.float32)
    model.load_state_dict({name: state[name] for name in model.state_dict()})
    return math.exp(sum(model(window, labels=window).loss.item() for window in windows) / WINDOWS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("results/checkpoints.json"))
    options = parser.parse_args()
    model = Path(
        huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    )
    record: dict[str, Any] = {"versions": versions("transformers", "compressed-tensors")}
    with tempfile.TemporaryDirectory() as scratch:
        sparse_checkpoint(Path(scratch, "model.safetensors"))
        record["open"] = seconds_and_megabytes("import numbafp4", f"numbafp4.open_checkpoint({scratch!r})")
        print("opening 10 GB: {:.2f} s, {:.0f} MB".format(*record["open"]))
        print_row("format", "seconds", "peak MB", "file MB", "perplexity")
        for format in ("bfloat16", "mxfp8", "nvfp4", "mxfp4"):
            out, cost = (model if format == "bfloat16" else Path(scratch, format)), [None, None]
            for _ in range(2 * (out != model)):  # the first run compiles
                command = ["quantize", str(model), str(out), "--format", format, "--overwrite"]
                cost = seconds_and_megabytes(
                    "", f"import numbafp4.cli; numbafp4.cli.app({command}, standalone_mode=False)"
                )
            record[format] = [*cost, (out / "model.safetensors").stat().st_size / 1e6, perplexity(out)]
            print_row(format, *record[format])
    write_json(options.json, record)


if __name__ == "__main__":
    main()
