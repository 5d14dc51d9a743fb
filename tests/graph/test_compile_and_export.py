import pytest
import torch

from tests.detectors import drawn, photos, tiny_model


@pytest.mark.parametrize("training", [False, True])
def test_the_core_is_one_graph_for_torch_compile(training):
    model = tiny_model().train(training)
    # Every box is sampled, so the draw makes no difference.
    for part in (model.rpn, model.roi_heads):
        part.fg_bg_sampler = type(part.fg_bg_sampler)(100_000, 0.5)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (model.pad(*photos()), model.pad(*drawn([(90, 150), (70, 100)], (0, 4)))):
            torch.testing.assert_close(compiled(*batch), model(*batch))
    torch._dynamo.reset()


@pytest.mark.parametrize("kind", ["mask", "keypoint"])
def test_the_exported_core_works_on_other_images(kind):
    model = tiny_model(kind).eval()
    exported = torch.export.export(model, (model.pad(photos()[0])[0],)).module()
    images = model.pad(drawn([(90, 150), (70, 100)], (0, 4))[0])[0]
    torch.testing.assert_close(exported(images), model(images))
