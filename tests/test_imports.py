import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tpu_detection

PACKAGE = Path(tpu_detection.__file__).parent
LAYERS = {"cli": 9, "testing": 9, "commands": 8, "training": 7, "inference": 6, "runs": 5, "export": 4}
LAYERS |= {"models": 3, "data": 3, "evaluation": 3, "runtime": 3, "config": 2, "ops": 2, "core": 1, "storage": 1}
LAYERS |= {"process": 0, "backend": 0, "machine": -1}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_one_way_and_only_the_backend_knows_the_front_ends():
    for file in PACKAGE.rglob("*.py"):
        home = file.relative_to(PACKAGE).with_suffix("").parts[0]
        for root, *rest in imports_of(file):
            place = file.relative_to(PACKAGE).parent.as_posix()
            assert root != "torch_xla" or place in ("backend/xla", "runtime/offline"), file
            assert root != "torch_tpu", file
            if home == "config" and rest[:1] == ["models"]:  # The families' records, which import no torch.
                continue
            if root == "tpu_detection" and rest and rest[0] in LAYERS and rest[0] != home and "__" not in home:
                assert LAYERS[rest[0]] < LAYERS.get(home, 0), f"{file} imports {rest[0]}"


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"\.(roi_heads|rpn)\b", "models/rcnn"),
        (r"_XLAC", "backend/xla/private.py"),
        (r"torch_tpu\._|ops\.tpu\._", "backend/torchtpu/private.py"),
        (r"\.type (==|!=|in) .?.(xla|tpu)|\bis_xla\b", "backend"),
        (r"\bmodel: Any\b", "nowhere"),
    ],
)
def test_inside_knowledge_stays_in_its_place(pattern, home):
    for file in PACKAGE.rglob("*.py"):
        if not file.is_relative_to(PACKAGE / home) and file.name != "moved.py":
            lines = [line for line in file.read_text().splitlines() if not line.startswith("from ")]
            assert not re.search(pattern, "\n".join(lines)), file


def test_the_package_loads_lazily_and_works_without_torch_xla():
    script = """
import sys
sys.modules["torch_xla"] = None
import tpu_detection.cli
tpu_detection.load_config("ssd300_vgg16")
assert "torch" not in sys.modules
from tpu_detection import *
from tests.detectors import photos, tiny_model
with audit():
    assert all(loss.isfinite() for loss in tiny_model()(*photos()).values())
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[1]
    )
    assert result.returncode == 0, result.stderr
