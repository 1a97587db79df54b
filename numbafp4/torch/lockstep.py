"""Running a model on many batches at once, a layer at a time.

Each batch's forward pass is a greenlet, which waits at every layer that is yet to be replaced. So one pass
serves a model of any structure, and each layer sees the inputs that the replaced ones before it give.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    """A layer's arguments for one batch, and the batch's attention mask if it has one."""

    arguments: tuple
    mask: Tensor | None


def run_in_lockstep(
    model: torch.nn.Module,
    batches: Sequence[Any],
    modules: list[str],
    replacement: Callable[[str, list[Call]], Any],
) -> None:
    """Call `replacement(module, calls)` for each module that a batch reaches, and go on with what it returns.

    The model is left as it was.
    """
    from greenlet import getcurrent, greenlet  # Nothing else that runs a model needs it.

    main, replaced, order = getcurrent(), dict[str, Any](), {name: i for i, name in enumerate(modules)}

    def forward(name: str, signature: inspect.Signature, *positional: Any, **named: Any) -> Any:
        arguments = signature.bind(*positional, **named).args
        if name not in replaced:
            main.switch((name, arguments))
        return replaced[name].forward(*arguments)

    with contextlib.ExitStack() as stack:
        for context in (
            torch.no_grad(),
            _evaluating(model),
            *(_diverted(model, n, forward) for n in modules),
        ):
            stack.enter_context(context)
        passes = {greenlet(functools.partial(_run, model, batch)): batch for batch in batches}
        for each in passes:
            stack.callback(each.throw)
        waiting = {each: each.switch() for each in passes}
        while stops := {each: stop for each, stop in waiting.items() if not each.dead}:
            name = min((name for name, _ in stops.values()), key=order.__getitem__)
            here = [each for each, stop in stops.items() if stop[0] == name]
            replaced[name] = replacement(
                name, [Call(stops[each][1], _mask_of(passes[each])) for each in here]
            )
            if len(replaced) == len(modules):
                return
            del stops
            for each in here:
                waiting[each] = each.switch()


def _run(model: torch.nn.Module, batch: Any) -> None:
    device = next(model.parameters()).device
    positional = () if isinstance(batch, Mapping) else batch if isinstance(batch, tuple | list) else (batch,)
    named = dict(batch) if isinstance(batch, Mapping) else {}
    if "use_cache" in inspect.signature(model.forward).parameters:
        named["use_cache"] = False

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    model(*map(moved, positional), **{name: moved(value) for name, value in named.items()})


def _mask_of(batch: Any) -> Tensor | None:
    return batch.get("attention_mask") if isinstance(batch, Mapping) else None


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def _diverted(model: torch.nn.Module, name: str, forward: Callable[..., Any]) -> Iterator[None]:
    layer = model.get_submodule(name)
    # Accelerate's hook takes the place of `forward`, and calls the other name.
    attribute = "_old_forward" if hasattr(layer, "_old_forward") else "forward"
    own, signature = vars(layer).get(attribute), inspect.signature(type(layer).forward.__get__(layer))
    vars(layer)[attribute] = functools.partial(forward, name, signature)
    try:
        yield
    finally:
        del vars(layer)[attribute]
        if own is not None:
            vars(layer)[attribute] = own
