"""Which of a model's tensors to quantise. The model itself is asked where it can be, and else names tell."""

import fnmatch
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from numbafp4.checkpoints.skeleton import Skeleton
from numbafp4.checkpoints.sources import Source, Stack, stacks_in

# Servers keep these in floats even where they are Linear layers. Each is matched with the parts of a
# module's name: with the last few, or with all for 0.
_KEPT = {
    "an embedding": (r".*(embed|emb$|_emb_|relative_attention_bias|pos_bias).*|wte|wpe|shared", 2),
    "a norm": (r".*norm.*|ln(_.*|\d*)", 2),
    "a router": (r".*router.*|gate|shared_expert_gate", 0),
    "the head": (r".*(lm_head|classifier).*|head|score|output_projection|predictions|qa_outputs", 0),
    "for multi-token prediction": (r"mtp.*|eh_proj", 0),
}
# Their projections are Conv1D, stored transposed, which their names do not show.
_TRANSPOSED_MODELS = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def is_router(module: str) -> bool:
    return any(re.fullmatch(_KEPT["a router"][0], part) for part in module.lower().split("."))


def model_types(config: dict[str, Any]) -> set[str]:
    """Return the model's own, and those of its parts."""
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    return {str(part.get("model_type")) for part in parts}


class Selection:
    """`sources` are all that will be stored, and `kept` has the reason for each that is not quantised."""

    def __init__(
        self,
        stored: Mapping[str, Source],
        types: set[str],
        block: int,
        ignore: Sequence[str],
        skeleton: Skeleton | None,
        only: Collection[str] | None = None,
    ) -> None:
        if not skeleton and (transposed := types & _TRANSPOSED_MODELS):
            raise ValueError(
                f"{min(transposed)} models have Conv1D layers, and only Linear ones can be quantised"
            )
        self._block, self._ignore, self._skeleton, self._only = block, ignore, skeleton, only
        # In any compressed-tensors folder, transformers looks for Llama 4's experts as Linear layers.
        self.has_linear_experts = bool(types & {"llama4", "llama4_text"})
        self.sources: dict[str, Source] = {}
        self.kept: dict[str, str] = {}
        stacks = stacks_in(stored)
        # GPT-OSS has a layout of its own, which holds whole stacks in MXFP4 and everything else in floats.
        self.has_whole_stacks = "gpt_oss" in types and self._take_whole(stacks)
        self._take([source for name, source in stored.items() if name not in stacks], stacks)
        modules = {
            module for source in (*stored.values(), *self.sources.values()) for module in self._names(source)
        }
        for pattern in ignore:
            if not any(matches(module, pattern) for module in modules):
                raise ValueError(f"no module matches the pattern {pattern!r} to ignore")
        self.rearranged = [
            name
            for name, source in self.sources.items()
            if name not in stored and source.stored[0].name not in stacks
        ]
        self.chosen = [name for name in self.sources if name not in self.kept]

    def spellings(self, name: str) -> list[str]:
        """Return a tensor's module as the file names it, and as transformers does."""
        place = self._skeleton.places.get(name) if self._skeleton else None
        return [module_of(name), *([module_of(place.name)] if place and not place.converter else [])]

    def aliases(self, source: Source) -> Iterator[str]:
        """Yield its name, that of the tensor it is part of, and transformers' for both."""
        for name in dict.fromkeys((source.name, source.stored[0].name)):
            yield name
            if self._skeleton and name in self._skeleton.places:
                yield self._skeleton.places[name].name

    def _names(self, source: Source) -> Iterator[str]:
        """Yield all that a pattern to ignore may call it."""
        return map(module_of, self.aliases(source))

    def _add(self, source: Source, reason: str | None) -> None:
        if source.name in self.sources:
            raise ValueError(f"the model holds {source.name!r} twice: as it is, and in another arrangement")
        self.sources[source.name] = source
        if reason:
            self.kept[source.name] = reason

    def _take_whole(self, stacks: dict[str, Stack]) -> bool:
        reasons = {name: self._reason(stack.whole()) for name, stack in stacks.items()}
        # Loaders take both of a layer's stacks quantised, or neither.
        layers = {stacks[name].module: reason for name, reason in reasons.items() if reason}
        for stack in stacks.values():
            self._add(stack.source if stack.module in layers else stack.whole(), layers.get(stack.module))
        return len(self.kept) < len(stacks)

    def _take(self, plain: list[Source], stacks: dict[str, Stack]) -> None:
        skeleton = self._skeleton
        parts = {name: stack.split() for name, stack in stacks.items() if name not in self.sources}
        if skeleton:
            skeleton.locate(part.name for split in parts.values() for part in split)
            experts = [source for source in plain if skeleton.merges(source.name)]
            plain = skeleton.rearranged(source for source in plain if not skeleton.merges(source.name))
            self._take_merged(experts, skeleton)
        for source in plain:
            self._add(source, self._reason_for_plain(source))
        for name, split in parts.items():
            self._take_stack(stacks[name], split)

    def _take_merged(self, experts: list[Source], skeleton: Skeleton) -> None:
        """Matrices that the loader makes one tensor of are all quantised, or none is."""
        targets = {source.name: skeleton.places[source.name].name for source in experts}
        reasons = {targets[source.name]: why for source in experts if (why := self._reason(source))}
        for source in experts:
            if targets[source.name] not in reasons:
                self._add(source, None)
        for stack in skeleton.rearranged(source for source in experts if targets[source.name] in reasons):
            self._add(stack, reasons[targets[stack.stored[0].name]])

    def _take_stack(self, stack: Stack, parts: list[Source]) -> None:
        reasons = [self._reason(part) for part in parts]
        if stack.has_bias:
            self._add(stack.source, "a stack of experts with biases")
        elif any(reasons) and not self.has_linear_experts:
            self._add(stack.source, next(filter(None, reasons)))
        else:
            for part, reason in zip(parts, reasons, strict=True):
                self._add(part, reason)

    def _reason_for_plain(self, source: Source) -> str | None:
        if not source.is_matrix:
            return "not a Linear layer's weight"
        reason = self._reason(source) or (self._skeleton and self._skeleton.reason_to_keep(source.name))
        return reason or ("GPT-OSS's layout quantises only experts" if self.has_whole_stacks else None)

    def _reason(self, source: Source) -> str | None:
        """Say what keeps a matrix, or a stack of them, in floats whichever program loads it."""
        modules = list(self._names(source))
        if any(matches(module, pattern) for pattern in self._ignore for module in modules):
            return "ignored"
        for kind, (pattern, last) in _KEPT.items():
            parts = {part for module in modules for part in module.lower().split(".")[-last:]}
            if any(re.fullmatch(pattern, part) for part in parts):
                return kind
        if source.shape[-1] % self._block or 0 in source.shape:
            return f"its rows are not whole blocks of {self._block}"
        is_wanted = self._only is None or any(name in self._only for name in self.aliases(source))
        return None if is_wanted else "it or its layer's other experts were not given"


def matches(module: str, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(f".{module}.", f"*.{own}.*") for own in (pattern, module_of(pattern)))
