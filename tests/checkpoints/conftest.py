import shutil

import pytest

from tests.support import DATA


@pytest.fixture
def sample(tmp_path):
    """A copy that a test may spoil, at a path with spaces and accents."""
    return lambda name: shutil.copytree(DATA / "checkpoints" / name, tmp_path / "modèle [à] moi" / name)
