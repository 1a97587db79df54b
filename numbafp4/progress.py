"""The progress bar of everything that takes a while."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn


def progress_bar(action: str, is_wanted: bool = True) -> Progress:
    """Return a bar that shows in a notebook, or on the standard error if that is a terminal."""
    console = Console(stderr=True)
    columns = (action, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    is_shown = is_wanted and (console.is_terminal or console.is_jupyter)
    return Progress(*columns, console=console, transient=True, disable=not is_shown)
