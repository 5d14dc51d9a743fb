import os
import shutil
import subprocess
import sys
from pathlib import Path

STAND_IN = """#!/bin/sh
# As Ubuntu's python3 without python3-venv: it makes the folder, and fails before pip is in it.
{python} -m venv --without-pip .venv; exit 1
"""


def test_a_venv_without_pip_is_made_again_or_the_missing_package_named(tmp_path):
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(Path(__file__).parents[1] / "scripts" / "setup.sh", tmp_path / "scripts")
    (tmp_path / "python").write_text(STAND_IN.format(python=sys.executable))
    (tmp_path / "python").chmod(0o755)

    def set_up(python):
        offline = {"PYTHON": str(python), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}
        return subprocess.run([script], env=os.environ | offline, capture_output=True, text=True)

    assert "apt install python3-venv" in set_up(tmp_path / "python").stderr
    assert "requirement uv" in set_up(sys.executable).stderr
    assert (tmp_path / ".venv" / "bin" / "pip").exists()
