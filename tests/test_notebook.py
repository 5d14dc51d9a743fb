from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.tiny_runs import tiny_config, tiny_shapes

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "finetune.ipynb"


@pytest.mark.large
@pytest.mark.slow
def test_the_notebook_runs_on_xlas_cpu_backend(chip, tmp_path):
    config = tiny_config("fasterrcnn", model={"weights_backbone": "none.safetensors", "trainable_backbone_layers": 0})
    (tmp_path / "tiny.yaml").write_text(config.to_yaml())
    tiny_shapes(tmp_path / "data")
    tiny_shapes(tmp_path / "new", seed=1)
    settings = f"""
import safetensors.torch, torchvision
safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), "none.safetensors")
DATA, PHOTOS, CORRECTED, CONFIG, DEVICE = "data", "new", "new", "tiny.yaml", "{chip.type}"
"""
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += settings
    NotebookClient(notebook, timeout=400, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "All checks passed" in printed and "step_seconds" in printed and "2 compiles, 0 fallbacks" in printed
    assert (tmp_path / "exported" / "weights.pth").is_file()
    shown = [output.data for output in outputs if "data" in output]
    assert [sum(kind in each for each in shown) for kind in ("image/jpeg", "image/png")] == [3, 3]
    assert (tmp_path / "prelabelled/annotations/instances_default.json").is_file() and "Classes kept from" in printed
    assert any("triangle" in each.get("text/html", "") for each in shown)
