"""Quantising a model into a compressed-tensors folder, a tensor at a time."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from numbafp4.checkpoints import companions, folders, selection
from numbafp4.checkpoints.config import Config, quantisation_of
from numbafp4.checkpoints.container import DTYPES, Tensor
from numbafp4.checkpoints.files import read_object, whole_file, whole_folder
from numbafp4.checkpoints.weights import entries_of
from numbafp4.checkpoints.writer import Slot, Writer
from numbafp4.cpu.pieces import pieces
from numbafp4.formats import BlockFormat, block_format
from numbafp4.ops.blocks import quantize


class Style(NamedTuple):
    """How compressed-tensors stores a format."""

    name: str
    recipe: str
    suffix: str
    data_dtype: str
    scale_dtype: str


STYLES = {
    "nvfp4": Style("nvfp4-pack-quantized", "compressed-tensors", "_packed", "U8", "F8_E4M3"),
    "mxfp4": Style("mxfp4-pack-quantized", "even", "_packed", "U8", "U8"),
    "mxfp8": Style("mxfp8-quantized", "rceil", "", "F8_E4M3", "U8"),
}


class Export:
    """Everything is checked, and the work planned, before `write` makes any file."""

    def __init__(self, model: Path, format: Any, ignore: Sequence[str], allows_experts: bool) -> None:
        self.format: BlockFormat = block_format(format)
        if self.format.name not in STYLES:
            raise ValueError(f"the format must be one of {', '.join(STYLES)}, not {self.format.name}")
        self.style, paths = STYLES[self.format.name], _whole_model(model)
        if folders.is_gguf(paths[0]):
            raise ValueError(
                f"{paths[0]} is GGUF, but the model must be a folder of safetensors with its config.json"
            )
        files, self.folder = folders.read_safetensors(paths), paths[0].parent
        self.block = cast(int, self.format.block)
        self.inputs = [*paths, *(file.path for file in files)]
        self.tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
        self.config = read_object(self.folder / "config.json")
        selection.check_model(self.config)
        is_plain = entries_of(self.tensors, Config()).keys() == self.tensors.keys()
        if (
            quantisation_of(self.config)
            or not is_plain
            or not all(t.dtype in DTYPES for t in self.tensors.values())
        ):
            raise ValueError(f"{model} is quantised already: start from the model that it was made of")
        modules = [selection.module_of(name) for name in self.tensors]
        for pattern in ignore:
            if not any(selection.is_ignored(module, pattern) for module in modules):
                raise ValueError(f"no module matches the pattern {pattern!r} to ignore")
        reasons = {name: selection.reason_to_keep(t, self.block, ignore) for name, t in self.tensors.items()}
        self.kept = {name: reason for name, reason in reasons.items() if reason}
        self.chosen = [name for name in self.tensors if name not in self.kept]
        if not self.chosen:
            raise ValueError(f"{model} has no weight of a Linear layer that {self.format.name} can quantise")
        if (
            self.format.name != "mxfp4"
            and not allows_experts
            and any(".experts." in name for name in self.chosen)
        ):
            raise ValueError(
                f"transformers 5.27 misreads a mixture's experts in {self.format.name}: "
                "use --format mxfp4, or pass --allow-experts if another program will load the model"
            )
        self.slots = {name: Slot(self.tensors[name].dtype, self.tensors[name].shape) for name in self.kept}
        for name in self.chosen:
            self.slots |= self._slots_of(self.tensors[name])

    def _slots_of(self, weight: Tensor) -> dict[str, Slot]:
        (rows, columns), style = weight.shape, self.style
        slots = {
            style.suffix: Slot(style.data_dtype, (rows, columns * self.format.element.bits // 8)),
            "_scale": Slot(style.scale_dtype, (rows, columns // self.block)),
            **({"_global_scale": Slot("F32", (1,))} if self.format.has_global_scale else {}),
        }
        return {weight.name + suffix: slot for suffix, slot in slots.items()}

    def write(
        self, out: Path, overwrite: bool, device: str | None, advance: Callable[[int], None]
    ) -> dict[str, str]:
        """Gives the files that were left out, and why. `advance` is told the bytes of each tensor read."""
        out = out.resolve()
        copied, left_out = companions.sort_files(self.folder, self.inputs, out)
        sources = [self.folder, self.folder / companions.CONFIG, *(self.folder / name for name in copied)]
        companions.check_output(out, overwrite, [*sources, *self.inputs], copied)
        with whole_folder(out, overwrite) as folder:
            for name in copied:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.folder / name, folder / name)
            config = self.config | {"quantization_config": self._settings()}
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
            with whole_file(folder / "model.safetensors") as file:
                self._write_tensors(Writer(file, self.slots, {"format": "pt"}), device, advance)
        return left_out

    def _write_tensors(self, writer: Writer, device: str | None, advance: Callable[[int], None]) -> None:
        groups = defaultdict(list)
        for name in self.chosen:
            groups[selection.fused_group(name)].append(self.tensors[name])
        for group in groups.values():
            amax = max(map(_largest_magnitude, group))
            for weight in group:
                self._write_weight(writer, weight, amax, device)
                weight.release()
                advance(weight.nbytes)
        for tensor in map(self.tensors.__getitem__, self.kept):
            writer.write(tensor.name, tensor.bytes())
            tensor.release()
            advance(tensor.nbytes)

    def _write_weight(self, writer: Writer, weight: Tensor, amax: np.float32, device: str | None) -> None:
        limit = amax if self.format.has_global_scale else None
        q = quantize(weight.array(), self.format, recipe=self.style.recipe, amax=limit, device=device)
        writer.write(weight.name + self.style.suffix, q.data)
        writer.write(weight.name + "_scale", q.scales)
        if limit is not None:
            # The recipe's own divisor: inverting the multiplier would round twice.
            with np.errstate(all="ignore"):
                divisor = np.float32(self.format.element.max * 448) * (np.float32(1) / amax)
            writer.write(
                weight.name + "_global_scale", np.array([divisor if np.isfinite(divisor) else 1], np.float32)
            )

    def _settings(self) -> dict[str, Any]:
        is_nv = self.format.has_global_scale
        weights = {
            "num_bits": self.format.element.bits,
            "type": "float",
            "symmetric": True,
            "dynamic": False,
            "strategy": "tensor_group" if is_nv else "group",
            "group_size": self.block,
            "scale_dtype": "torch.float8_e4m3fn" if is_nv else "torch.uint8",
        }
        group = {
            "format": self.style.name,
            "targets": ["Linear"],
            "weights": weights,
            "input_activations": None,
        }
        kept = [selection.module_of(name) for name in self.kept if selection.is_matrix(self.tensors[name])]
        return {
            "quant_method": "compressed-tensors",
            "format": self.style.name,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": list(dict.fromkeys([*kept, *selection.TIED_HEADS])),
        }


def _whole_model(model: Path) -> list[Path]:
    """One file stands for all its folder's weights, since the config describes them all."""
    paths = folders.entry_points(model)
    if model.is_dir() or folders.is_gguf(model) or model.suffix == ".json":
        return paths
    whole = folders.entry_points(model.parent)
    if model in (file.path for file in folders.read_safetensors(whole)):
        return whole
    return folders.all_shards(model)


def _largest_magnitude(weight: Tensor) -> np.float32:
    values = weight.array()
    with np.errstate(all="ignore"):
        largest = np.max(
            [np.abs(piece.of(values).astype(np.float32)).max() for piece in pieces(values.shape)]
        )
    if not np.isfinite(largest):
        raise ValueError(f"{weight.name!r} holds NaN or infinity, and would decode to NaN")
    return largest
