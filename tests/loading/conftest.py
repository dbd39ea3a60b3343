import json
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parent.parent / "models" / "fixtures"


@pytest.fixture
def copy_model(tmp_path):
    """Makes a copy of a tiny checkpoint that the test may damage."""

    def copy(name, **config_changes):
        folder = shutil.copytree(FIXTURES / name, tmp_path / name, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | config_changes))
        return folder

    return copy
