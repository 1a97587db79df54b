"""Telling loaders exactly what was quantised, and users what servers will make of it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from numbafp4.checkpoints.selection import Selection, module_of
from numbafp4.checkpoints.skeleton import Skeleton
from numbafp4.checkpoints.sources import EXPERT, stacks_in
from numbafp4.formats import BlockFormat

# SGLang asks for the scheme of a layer's experts under these names, whatever the file calls them.
_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def settings(
    selection: Selection, format: BlockFormat, style: str, skeleton: Skeleton | None
) -> dict[str, Any]:
    """Return the `quantization_config`."""
    kept = {name: selection.sources[name] for name in selection.kept}
    matrices, stacks = [name for name, source in kept.items() if source.is_matrix], stacks_in(kept).values()
    # A head that is tied to the embedding has no tensor.
    others = {"lm_head", *_modules(selection, matrices), *(skeleton.linears if skeleton else ())}
    if selection.has_whole_stacks:
        others |= {stack.module for stack in stacks}
        return {"quant_method": "mxfp4", "modules_to_not_convert": sorted(others)}
    chosen = _modules(selection, selection.chosen)
    others = (
        others | {f"{stack.module}.0.{name}" for stack in stacks for name in stack.projections}
    ) - chosen
    return compressed_tensors(format, style, chosen, others)


def compressed_tensors(format: BlockFormat, style: str, chosen: set[str], others: set[str]) -> dict[str, Any]:
    """Return the settings that quantise the `chosen` modules, and none of the `others`."""
    weights = {
        "num_bits": format.element.bits,
        "type": "float",
        "symmetric": True,
        "dynamic": False,
        "strategy": "tensor_group" if format.has_global_scale else "group",
        "group_size": format.block,
        "scale_dtype": "torch.float8_e4m3fn" if format.has_global_scale else "torch.uint8",
    }
    group = {
        "format": style,
        "targets": _patterns(chosen, others),
        "weights": weights,
        "input_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": style,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        # SGLang raises for a layer that is neither a target nor ignored.
        "ignore": sorted(others),
        # Transformers would decode at the first call anyway, but too late for the many models that look at
        # a layer's weight before it, and into bfloat16 whatever the model's dtype. Servers ignore this.
        "dequantize": True,
    }


def _modules(selection: Selection, names: Iterable[str]) -> set[str]:
    return with_servers_names({module for name in names for module in selection.spellings(name)})


def with_servers_names(modules: set[str]) -> set[str]:
    experts = [module.rpartition(".") for module in modules if EXPERT.fullmatch(f"{module}.weight")]
    return modules | {f"{expert}.{_PROJECTIONS.get(last, last)}" for expert, _, last in experts}


def notes_on_servers(selection: Selection, groups: list[list[str]], format: BlockFormat) -> list[str]:
    """Known limits of vLLM and SGLang that the folder meets."""
    layers, notes = defaultdict(list), []
    for name in selection.sources:
        if layer := re.fullmatch(r"(.*\bexperts)\.(\d+\.\w+\.weight|\w+_proj)", name):
            layers[layer[1]].append(name)
    for group in (*groups, *layers.values()):
        examples = {name in selection.kept: module_of(name) for name in group}
        if len(examples) == 2:
            notes.append(f"vLLM and SGLang need {examples[True]} quantised too, or {examples[False]} ignored")
            break
    if selection.rearranged:
        notes.append(
            f"servers may not read {selection.rearranged[0]}, which is stored as transformers holds it"
        )
    if format.name == "mxfp8":
        notes.append("SGLang refuses mxfp8 weights without quantised activations")
    return notes


def _patterns(chosen: Collection[str], others: Collection[str]) -> list[str]:
    """Patterns that match every chosen module and none of the others.

    Loaders put different prefixes on a module's name, so a pattern starts at the list of layers, or as much
    earlier as is needed to tell it from the others.
    """
    taken = {
        ".".join(parts[start:])
        for parts in (module.split(".") for module in others)
        for start in range(len(parts))
    }
    families = defaultdict(set)
    for module in chosen:
        parts = module.split(".")
        latest = next((i for i, part in enumerate(parts) if part.isdecimal()), len(parts) - 1) - 1
        ends = (parts[start:] for start in range(max(latest, 0), -1, -1))
        end = next((end for end in ends if ".".join(end) not in taken), None)
        shape = tuple(None if part.isdecimal() else re.escape(part) for part in end or parts)
        families[r"(.*\.)?" if end else "", shape].add(tuple(filter(str.isdecimal, end or parts)))
    return sorted(
        f"re:{start}{_filled(shape, choices)}$"
        for (start, shape), indices in families.items()
        for choices in _products(indices)
    )


def _products(indices: set[tuple[str, ...]]) -> list[list[list[str]]]:
    """Lists of choices for each index, whose combinations are exactly `indices`."""
    if indices == {()}:
        return [[]]
    tails, heads = defaultdict(set), defaultdict(list)
    for head, *tail in indices:
        tails[head].add(tuple(tail))
    for head in sorted(tails, key=int):
        heads[frozenset(tails[head])].append(head)
    return [[choices, *rest] for tail, choices in heads.items() for rest in _products(set(tail))]


def _filled(shape: tuple[str | None, ...], choices: list[list[str]]) -> str:
    numbers = (f"({'|'.join(choice)})" for choice in choices)
    return r"\.".join(next(numbers) if part is None else part for part in shape)
