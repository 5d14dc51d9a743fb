import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tpu_detection

PACKAGE = Path(tpu_detection.__file__).parent
LAYERS = [
    "credentials moved wording",
    "errors",
    "extras",
    "machine process",
    "backend storage",
    "core",
    "config ops",
    "data evaluation models runtime",
    "exports",
    "runs",
    "inference",
    "training",
    "commands",
    "cli testing",
    "__init__ __main__",
]
"""From the bottom up. A module imports only from its own package and from lower layers."""
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}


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
            if root == "tpu_detection" and rest and rest[0] not in (home, "__version__"):
                assert HEIGHT[rest[0]] < HEIGHT[home], f"{file} imports {rest[0]}"


def test_only_the_models_import_the_detr_family():
    others = [file for file in PACKAGE.rglob("*.py") if not file.is_relative_to(PACKAGE / "models")]
    assert [file for file in others if any(names[1:3] == ["models", "detr"] for names in imports_of(file))] == []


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


def test_the_helpers_in_the_rules_for_model_code_are_public_and_documented():
    docs = Path(__file__).parents[1] / "docs"
    rules = (docs / "architecture.md").read_text().partition("## Rules for model code")[2].partition("\n## ")[0]
    names = {name for rule in re.findall(r"^\|([^|]*)", rules, re.M) for name in re.findall(r"`([\w.]+)", rule)}
    assert "take" in names and names <= set(tpu_detection.ops.__all__)
    manual = (docs / "add-a-detector.md").read_text()
    assert [name for name in names if f"`{name}(" not in manual or not getattr(tpu_detection.ops, name).__doc__] == []


def test_the_example_of_a_detector_imports_only_public_names():
    public = {f"tpu_detection.{name}" for name in tpu_detection.__all__}
    public |= {"tpu_detection", *(f"tpu_detection.ops.{name}" for name in tpu_detection.ops.__all__)}
    imported = map(".".join, imports_of(Path(__file__).parents[1] / "scripts/own_model.py"))
    assert {name for name in imported if name.startswith("tpu_detection")} <= public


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
