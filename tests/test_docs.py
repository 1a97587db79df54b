"""Every Python example in the README and the docs runs. A page's examples share their names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
# These need PyTorch and transformers, and `tests/stacks/` runs them.
WITH_MODELS = {page: PAGES.pop(page) for page in ("models.md", "quantizers.md", "training.md")}
WITH_MODELS["README.md"] = [PAGES["README.md"].pop(0)]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=pytest.mark.toolchain if page == "blackwell.md" else ())
        for page, examples in sorted(PAGES.items())
        if examples
    ],
)
def test_examples(page):
    exec("\n".join(PAGES[page]), {"__name__": __name__})
