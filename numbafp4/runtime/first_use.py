"""Guarding instructions that no GPU has run for this project: each must first give known answers."""

import os
import threading
from collections.abc import Callable

from numbafp4.device.ptx.architectures import BLACKWELL
from numbafp4.runtime.queue import GPU, Queue

SWITCH = "NUMBAFP4_PROVEN_ONLY"

_verdicts: dict[tuple[GPU, str], bool] = {}
_started: set[tuple[GPU, str]] = set()
_checking = threading.RLock()


def usable_architecture(gpu: GPU) -> str:
    """The one whose converts and multiplies may be used. An H100 has run all those of sm_89."""
    if gpu.architecture not in BLACKWELL:
        return gpu.architecture
    setting = os.environ.get(SWITCH, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, not {setting!r}")
    return "sm_89" if setting == "1" else gpu.architecture


def require(queue: Queue, path: str, is_right: Callable[[Queue], bool]) -> None:
    """Run the check once for each GPU, and raise in every call if it failed."""
    if not queue.can_run:
        return
    key = (queue.gpu, path)
    if key not in _verdicts:
        with _checking:
            if key in _started:  # this is the check's own use of the path
                return
            _started.add(key)
            try:
                if key not in _verdicts:
                    with queue.aside() as other:
                        _verdicts[key] = is_right(other)
            except RuntimeError as error:
                raise _failure(queue.gpu, path, f"could not run its check ({error})") from error
            finally:
                _started.remove(key)
    if not _verdicts[key]:
        raise _failure(queue.gpu, path, "gave wrong results for known inputs")


def _failure(gpu: GPU, path: str, outcome: str) -> RuntimeError:
    return RuntimeError(
        f"{path} {outcome} on {gpu.name}. Set {SWITCH}=1 to get the same results from the ordinary "
        "kernels, and please report this with the output of `numbafp4 selftest`"
    )
