"""Quantising a model into a folder that other programs load, a tensor at a time."""

import json
import os
import shutil
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from numbafp4.checkpoints import companions, declaration, folders
from numbafp4.checkpoints.config import Config, quantisation_of
from numbafp4.checkpoints.container import DTYPES
from numbafp4.checkpoints.files import read_object, whole_file, whole_folder
from numbafp4.checkpoints.fusion import fused_groups
from numbafp4.checkpoints.hub import local_path
from numbafp4.checkpoints.quantizers import Given, Rounding, format_of
from numbafp4.checkpoints.selection import Selection, model_types
from numbafp4.checkpoints.skeleton import Skeleton, UnavailableError
from numbafp4.checkpoints.sources import EXPERT, Source
from numbafp4.checkpoints.weights import entries_of
from numbafp4.checkpoints.writer import Slot, Writer
from numbafp4.formats import BlockFormat, block_format
from numbafp4.quantized import QuantizedArray


class Style(NamedTuple):
    """Says how compressed-tensors stores a format."""

    name: str
    recipe: str
    suffix: str
    data_dtype: str
    scale_dtype: str


STYLES = {
    block_format("nvfp4"): Style("nvfp4-pack-quantized", "compressed-tensors", "_packed", "U8", "F8_E4M3"),
    block_format("mxfp4"): Style("mxfp4-pack-quantized", "even", "_packed", "U8", "U8"),
    block_format("mxfp8"): Style("mxfp8-quantized", "rceil", "", "F8_E4M3", "U8"),
}


class Export:
    """Everything is checked, and the work planned, before `write` makes any file.

    `warnings` say why transformers will not load the result, or why that is not known.
    """

    def __init__(
        self,
        model: Path,
        format: Any,
        ignore: Sequence[str],
        allows_experts: bool,
        only: Collection[str] | None = None,
    ) -> None:
        """With `only`, no other weights are quantised. Its names are the file's or transformers'."""
        self._open(model)
        types = model_types(self.config)
        usual = "mxfp4" if "gpt_oss" in types else "nvfp4"
        self.format: BlockFormat = block_format(usual if format is None else format)
        if self.format not in STYLES:
            names = ", ".join(known.name for known in STYLES)
            raise ValueError(f"the format must be one of {names}, not {self.format.name}")
        self.style, self.block = STYLES[self.format], cast(int, self.format.block)
        self.warnings: list[str] = []
        stored = {name: Source.of(tensor) for name, tensor in self.tensors.items()}
        try:
            skeleton = Skeleton(self.config, stored)
        except UnavailableError as error:
            skeleton = None
            self._warn_unchecked(error)
        self.selection = selection = Selection(stored, types, self.block, ignore, skeleton, only)
        self.sources, self.chosen, self.kept = selection.sources, selection.chosen, selection.kept
        if not self.chosen:
            raise ValueError(
                f"{model} has no weight of a Linear layer that {self.format.name} can quantise. "
                f"Each tensor is one of: {'; '.join(sorted(set(self.kept.values())))}"
            )
        self._check_experts(skeleton, allows_experts)
        self.slots = {name: Slot(self.sources[name].dtype, self.sources[name].shape) for name in self.kept}
        for name in self.chosen:
            self.slots |= self._slots_of(self.sources[name])
        weights = [name for name, source in self.sources.items() if source.is_matrix or name not in self.kept]
        self.groups = fused_groups({module: name for name in weights for module in selection.spellings(name)})
        self.notes = declaration.notes_on_servers(selection, self.groups, self.format)
        self.settings = declaration.settings(selection, self.format, self.style.name, skeleton)
        try:
            if skeleton and not self.warnings and (problem := self._rehearse(skeleton)):
                self.warnings.append(f"{skeleton.loader} cannot load this folder: {problem}")
        except UnavailableError as error:
            self._warn_unchecked(error)

    def _open(self, model: Path) -> None:
        paths = _whole_model(model)
        if folders.is_gguf(paths[0]):
            raise ValueError(
                f"{paths[0]} is GGUF, but the model must be a folder of safetensors with its config.json"
            )
        files, self.folder = folders.read_safetensors(paths), paths[0].parent
        self.inputs = [*paths, *(file.path for file in files)]
        self.tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
        self.config = read_object(self.folder / companions.CONFIG)
        # It would send transformers to a file that the new folder does not have.
        self.config.pop("transformers_weights", None)
        is_plain = entries_of(self.tensors, Config()).keys() == self.tensors.keys()
        if (
            quantisation_of(self.config)
            or not is_plain
            or not all(t.dtype in DTYPES for t in self.tensors.values())
        ):
            raise ValueError(f"{model} is quantised already: start from the model that it was made of")

    def _warn_unchecked(self, error: UnavailableError) -> None:
        self.warnings.append(f"could not check that transformers loads this model: {error}")

    def _check_experts(self, skeleton: Skeleton | None, allows_experts: bool) -> None:
        """Transformers decodes experts that it stacks by other code, which knows only MXFP4."""
        if self.format.name == "mxfp4":
            return
        if self.selection.has_whole_stacks:
            raise ValueError(
                f"transformers reads GPT-OSS's experts only in mxfp4, not {self.format.name}: "
                "use --format mxfp4, or --ignore experts"
            )
        is_merged = skeleton.merges if skeleton else EXPERT.fullmatch
        if not self.selection.has_linear_experts and any(map(is_merged, self.chosen)):
            problem = f"transformers 5.27 misreads a mixture's experts in {self.format.name}"
            if not allows_experts:
                raise ValueError(
                    f"{problem}: use --format mxfp4, or pass --allow-experts if another program will load "
                    "the model"
                )
            why = (
                "it drops their global scales"
                if self.format.has_global_scale
                else "it misapplies their scales"
            )
            self.warnings.append(f"{problem}: {why}")

    def _rehearse(self, skeleton: Skeleton) -> str | None:
        """Give the reason why transformers cannot load the folder, after trying both its ways of decoding."""
        if homeless := [name for name in self.chosen if not skeleton.holds(name)]:
            return (
                "it reads this model's experts only unquantised, and would leave them random "
                f"({homeless[0]}). For transformers, pass --ignore experts"
            )
        # Undecoded, GPT-OSS would have it download kernels.
        problem = skeleton.rehearse(self.settings | {"dequantize": True}, self.slots)
        packed = self.settings | {"dequantize": False}
        if not problem or self.selection.has_whole_stacks or skeleton.rehearse(packed, self.slots):
            return problem
        self.settings, stored = packed, DTYPES[self.sources[self.chosen[0]].dtype].name
        if (dtype := self.config.get("dtype") or self.config.get("torch_dtype") or stored) != "bfloat16":
            return f'it decodes these layers to bfloat16 in a model of {dtype}, unless given dtype="bfloat16"'
        return None

    def _slots_of(self, weight: Source) -> dict[str, Slot]:
        """Return the codes, the scales, and any global scale."""
        (*rows, columns), style = weight.shape, self.style
        scales = (*rows, columns // self.block)
        if self.selection.has_whole_stacks:
            slots = {"_blocks": Slot("U8", (*scales, self.block // 2)), "_scales": Slot("U8", scales)}
        else:
            slots = {
                style.suffix: Slot(style.data_dtype, (*rows, columns * self.format.element.bits // 8)),
                "_scale": Slot(style.scale_dtype, scales),
                **({"_global_scale": Slot("F32", (1,))} if self.format.has_global_scale else {}),
            }
        return {weight.name + suffix: slot for suffix, slot in slots.items()}

    def check_output(self, out: Path, overwrite: bool) -> tuple[list[Path], dict[str, str]]:
        """Return the files to copy, and the reason for each that is left out."""
        copied, left_out = companions.sort_files(self.folder, self.inputs, self.tensors.keys(), out.resolve())
        sources = [self.folder, self.folder / companions.CONFIG, *(self.folder / name for name in copied)]
        companions.check_output(out.resolve(), overwrite, [*sources, *self.inputs], copied)
        return copied, left_out

    def write(
        self, out: Path, overwrite: bool, quantizer: Rounding | Given, advance: Callable[[int], object]
    ) -> dict[str, str]:
        """Return the files that were left out, and why. `advance` is told the bytes of each tensor."""
        copied, left_out = self.check_output(out, overwrite)
        with whole_folder(out.resolve(), overwrite) as folder:
            for name in copied:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.folder / name, folder / name)
            config = self.config | {"quantization_config": self.settings}
            (folder / companions.CONFIG).write_text(json.dumps(config, indent=2) + "\n")
            with whole_file(folder / companions.WEIGHTS) as file:
                writer = Writer(file, self.slots, {"format": "pt"} | quantizer.metadata)
                for source, arrays in self._in_order(quantizer):
                    for slot, array in arrays.items():
                        writer.write(slot, array)
                        advance(array.nbytes)
                    for tensor in source.stored:
                        tensor.release()
        return left_out

    def _in_order(self, quantizer: Rounding | Given) -> Iterator[tuple[Source, dict[str, np.ndarray]]]:
        for group in self.groups:
            weights = [self.sources[name] for name in group if name not in self.kept]
            for weight, parts in zip(weights, quantizer.parts_of(weights), strict=True):
                yield weight, dict(zip(self._slots_of(weight), parts, strict=True))
        yield from ((self.sources[name], {name: self.sources[name].read()}) for name in self.kept)


def export_checkpoint(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    weights: Mapping[str, QuantizedArray],
    *,
    overwrite: bool = False,
    allow_experts: bool = False,
) -> None:
    """Copy a model with some weights replaced by your quantised ones, in the layout of `numbafp4 quantize`.

    The folder appears whole or not at all. What would keep transformers or a server from loading it is
    given as a warning.

    Args:
        model: A Hugging Face id, or a folder with config.json and safetensors.
        out: The folder to make.
        weights: From a weight's name, in the files or in transformers, to `[N, K]` or a stack of experts.
            All are nvfp4, mxfp4 or mxfp8, with the format's own block.
        overwrite: Whether to replace a model in `out`.
        allow_experts: Whether to write experts in a format that transformers misreads.
    """
    export = Export(
        local_path(os.fspath(model), whole=True), format_of(weights), (), allow_experts, weights.keys()
    )
    given = Given(export.selection, export.groups, weights)
    export.write(Path(out), overwrite, given, lambda _: None)
    for warning in (*export.warnings, *export.notes, *given.notes):
        warnings.warn(warning, stacklevel=2)


def _whole_model(model: Path) -> list[Path]:
    """One file stands for all its folder's weights, since the config describes them all."""
    paths = folders.entry_points(model)
    if model.is_dir() or folders.is_gguf(model) or model.suffix == ".json":
        return paths
    whole = folders.entry_points(model.parent)
    if model in (file.path for file in folders.read_safetensors(whole)):
        return whole
    return folders.all_shards(model)
