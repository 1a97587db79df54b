"""A model as transformers builds it on PyTorch's meta device, where tensors have shapes but no values.

A file's tensor names are not its model's module names, and do not tell a Linear layer from any other.
"""

import contextlib
import copy
import functools
import io
import json
import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numbafp4.checkpoints.container import DTYPES
from numbafp4.checkpoints.sources import EXPERT, Source
from numbafp4.checkpoints.writer import Slot


class UnavailableError(Exception):
    """Transformers cannot be asked about this model here."""


class Place(NamedTuple):
    """The parameter that a tensor is loaded into, and what rearranges it on the way, if anything does."""

    name: str
    converter: Any = None
    pattern: str | None = None
    takes_parts: bool = True  # whether the tensors of a quantised weight would get there too


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    """Silence logs and progress bars. A model's own code runs here, and may raise anything."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            yield
    except UnavailableError:
        raise
    except ModuleNotFoundError as error:
        raise UnavailableError(f"{error.name} is not installed") from None
    except Exception as error:
        raise UnavailableError(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}") from None
    finally:
        logging.disable(level)


class Skeleton:
    """Nothing is downloaded, and no code in the model's folder is run."""

    def __init__(self, config: dict[str, Any], sources: Mapping[str, Source]) -> None:
        self._config, self._sources, self.places = config, sources, dict[str, Place]()
        with _asking():
            import torch
            import transformers
            from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION as PATCHES

            self.loader = f"transformers {transformers.__version__}"
            if config.get("model_type") not in transformers.CONFIG_MAPPING:
                raise UnavailableError(f"{self.loader} has no model of type {config.get('model_type')!r}")
            parsed = self._parsed({})
            with torch.device("meta"):
                self._model = model_class(parsed)._from_config(parsed)
                self._check_fit()
                for name, module in list(self._model.named_modules()):
                    patch = PATCHES.get(type(module).__name__)
                    if patch and "compressed-tensors" in patch["quantization_methods"]:
                        replacement = patch["module_name"](self._model.config.get_text_config())
                        self._model.set_submodule(name, replacement)
            self._state, tied = self._model.state_dict(), self._model.all_tied_weights_keys
            self._tied, self._head = {*tied, *tied.values()}, self._model.get_output_embeddings()
            modules = self._model.named_modules(remove_duplicate=False)
            self.linears = {name: module for name, module in modules if isinstance(module, torch.nn.Linear)}

    def _parsed(self, changes: dict[str, Any]) -> Any:
        """Read it from a file, since transformers decodes and mends some settings only as it reads one."""
        from transformers import AutoConfig

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self._config | changes))
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)

    def _check_fit(self) -> None:
        self._state = self._model.state_dict()
        self.locate(self._sources)
        if 2 * sum(place.name in self._state for place in self.places.values()) <= len(self.places):
            raise UnavailableError(f"its {type(self._model).__name__} has no place for most of these tensors")

    def locate(self, names: Iterable[str]) -> None:
        self.places |= places_in(self._model, self._state, names)

    def holds(self, name: str) -> bool:
        return self.places[name].name in self._state

    def merges(self, name: str) -> bool:
        """Say whether this is one expert's matrix, which the loader stacks with the others'."""
        return bool(self.places[name].converter and EXPERT.fullmatch(name) and self.holds(name))

    def reason_to_keep(self, name: str) -> str | None:
        """Return None for a matrix that the loader can take quantised."""
        place = self.places[name]
        if not self.holds(name):
            return "not in transformers' model"
        if self.merges(name):
            return None
        module, _, last = place.name.rpartition(".")
        if module not in self.linears or last != "weight":
            return f"not a Linear layer's weight ({type(self._model.get_submodule(module)).__name__})"
        if place.converter or not place.takes_parts:
            return "rearranged by transformers as it loads"
        if self.linears[module] is self._head:
            return "the head"
        return "tied to another weight" if place.name in self._tied else None

    def rearranged(self, sources: Iterable[Source]) -> list[Source]:
        """These as they must be stored, if they are to reach the model unquantised.

        In a compressed-tensors folder, transformers takes any `weight` that it has to stack, join or split
        for a packed one, and drops it if it is not. So those are stored with that done already.
        """
        unchanged, groups = [], defaultdict(list)
        for source in sources:
            place = self.places[source.name]
            if place.pattern and place.pattern.endswith(".weight") and self.holds(source.name):
                groups[place.name].append(source)
            else:
                unchanged.append(source)
        changed = [new for group in groups.values() for new in self._converted(group)]
        self.locate(source.name for source in changed)
        return unchanged + changed

    def _converted(self, group: list[Source]) -> list[Source]:
        import torch
        from transformers.core_model_loading import dot_natural_key

        def convert(tensor_of: Callable[[Source], Any]) -> dict[str, Any]:
            return converted(self._model, self.places, {source.name: tensor_of(source) for source in group})

        def read(name: str) -> np.ndarray:
            result = convert(_with_values)[name].to(_torch_dtype(dtype)).contiguous()
            return result.view(torch.uint8).numpy().view(DTYPES[dtype])

        group = sorted(group, key=lambda source: dot_natural_key(source.name))
        dtype = group[0].dtype
        stored, results = tuple(tensor for source in group for tensor in source.stored), convert(_on_meta)
        # Servers know a stack by the name that its experts had in the file.
        expert = EXPERT.fullmatch(group[0].name) if len(results) == 1 else None
        return [
            Source(
                f"{expert[1]}.{name.rpartition('.')[2]}" if expert else name,
                dtype,
                tuple(result.shape),
                functools.partial(read, name),
                stored,
            )
            for name, result in results.items()
        ]

    def rehearse(self, settings: dict[str, Any], slots: Mapping[str, Slot]) -> str | None:
        """Load a folder with these settings and tensors, but no values. Give what went wrong, if anything."""
        with _asking():
            import accelerate  # noqa: F401

            if settings["quant_method"] == "compressed-tensors":
                import compressed_tensors  # noqa: F401
        try:
            left_out = self._lacking({"quantization_config": settings}, slots)
        except UnavailableError as error:
            # The fault is the folder's only if the original loads.
            self._lacking({}, self._sources)
            return f"loading it raises {error}"
        left_out = left_out and left_out - self._lacking({}, self._sources)
        return f"it would leave {len(left_out)} weights random, such as {min(left_out)}" if left_out else None

    def _lacking(self, changes: dict[str, Any], tensors: Mapping[str, Slot | Source]) -> set[str]:
        with _asking():
            return lacking(type(self._model), self._parsed(changes), tensors)


def lacking(kind: Any, config: Any, tensors: Mapping[str, Any]) -> set[str]:
    """Load tensors of these shapes and dtypes, but no values, and return the weights that they leave out."""
    with _asking():
        _, report = kind.from_pretrained(
            None,
            config=config,
            state_dict={name: _on_meta(tensor) for name, tensor in tensors.items()},
            device_map="meta",
            use_kernels=False,
            output_loading_info=True,
        )
    return set(report["missing_keys"])


def places_in(
    model: Any, state: Mapping[str, Any], names: Iterable[str], rules: Any = None
) -> dict[str, Place]:
    """Follow the loader's own rules into the model's `state`. Some depend on the order of the names."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(model) if rules is None else rules
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    places = {}
    for name in sorted(names, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, state
        )
        packed, plain = (loading.apply_renamings(name + end, renamings) for end in ("_packed", ""))
        places[name] = (
            Place(name, takes_parts=False)
            if target not in state and name in state
            else Place(target, by_pattern.get(pattern), pattern, packed == f"{plain}_packed")
        )
    return places


def converted(model: Any, places: Mapping[str, Place], tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Run the converter that these tensors share, and return its results by their names in the model."""
    from transformers.core_model_loading import dot_natural_key

    first = places[next(iter(tensors))]
    converter = copy.deepcopy(first.converter)
    for name in sorted(tensors, key=dot_natural_key):
        converter.add_tensor(first.name, name, places[name].pattern, tensors[name])
    results = converter.convert(first.name, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def model_class(config: Any) -> Any:
    import transformers

    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    found = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return found or transformers.MODEL_MAPPING[type(config)]


def _torch_dtype(dtype: str) -> Any:
    import torch

    return getattr(torch, DTYPES[dtype].name)


def _on_meta(tensor: Slot | Source) -> Any:
    import torch

    dtype = _torch_dtype(tensor.dtype) if isinstance(tensor.dtype, str) else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="meta")


def _with_values(source: Source) -> Any:
    import torch

    return torch.from_numpy(np.array(source.read(), order="C").view(np.uint8)).view(
        _torch_dtype(source.dtype)
    )
