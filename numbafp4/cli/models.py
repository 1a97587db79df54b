"""What the commands that run a model have in common."""

import sys
from pathlib import Path
from typing import Any

from numbafp4.checkpoints.hub import local_path

CONTEXT = 1024


def import_transformers(purpose: str) -> Any:
    try:
        import transformers

        import numbafp4.transformers  # noqa: F401
    except ModuleNotFoundError as error:
        raise RuntimeError(f"{purpose} needs {error.name}: install numbafp4 with its models extra") from None
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers


def text_tools(purpose: str) -> Any:
    import_transformers(purpose)
    from numbafp4.transformers import text

    return text


def model_folder(name: str) -> Path:
    path = local_path(name, whole=True)
    return path if path.is_dir() else path.parent
