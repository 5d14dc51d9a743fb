"""What a user changes on a stock model takes effect, or is refused by name."""

import functools
import io

import pytest
import torch
from torchvision.models import detection
from torchvision.models.detection import _utils

import tpu_detection
from tests.conformance.test_models import batch
from tests.detectors import tiny_model
from tests.families import fcos, retinanet, small_ssd
from tests.marks import needs_torchscript
from tpu_detection import InputError


@pytest.mark.parametrize(
    ("new_model", "owner", "name"),
    [
        (tiny_model, detection.roi_heads, "fastrcnn_loss"),
        (tiny_model, detection.roi_heads, "maskrcnn_loss"),
        (tiny_model, detection.roi_heads.RoIHeads, "forward"),
        (tiny_model, detection.rpn.RegionProposalNetwork, "compute_loss"),
        (tiny_model, detection.generalized_rcnn.GeneralizedRCNN, "eager_outputs"),
        (retinanet, detection.retinanet, "sigmoid_focal_loss"),
        (retinanet, detection.retinanet.RetinaNetClassificationHead, "compute_loss"),
        (fcos, detection.fcos, "generalized_box_iou_loss"),
        (small_ssd, detection.ssd.SSD, "postprocess_detections"),
        (small_ssd, detection.ssd.box_ops, "batched_nms"),
    ],
)
def test_a_patch_on_torchvision_is_refused(new_model, owner, name, monkeypatch):
    model = new_model()
    model(*batch())
    monkeypatch.setattr(owner, name, functools.wraps(getattr(owner, name))(lambda *_: None))
    for attempt in (model, model.pad):
        with pytest.raises(InputError, match=rf"patched \S*\.{name}\b.*no effect"):
            attempt(*batch())
    if "loss" in name:  # It has no part in detecting.
        assert len(model.eval()(batch()[0])) == 2
    else:
        with pytest.raises(InputError, match=name):
            model.eval()(batch()[0])


def test_a_replaced_method_or_hook_is_named():
    model = tiny_model()
    model.roi_heads.postprocess_detections = lambda *_: None
    model.transform.register_forward_hook(lambda *_: None)
    with pytest.raises(InputError, match=r"hook on transform and the replaced roi_heads\.postprocess"):
        model(*batch())
    model = tiny_model().eval()
    model.rpn.train()
    with pytest.raises(InputError, match="rpn is in training mode"):
        model(*batch())

    class Head(detection.fcos.FCOSHead):
        def compute_loss(self, *_):
            return {}

    with pytest.raises(InputError, match=r"head is a Head with its own compute_loss.*override `losses`"):
        fcos(head=Head(64, 1, 3))(*batch())


def test_a_stock_subclass_loses_no_method_unnoticed():
    class Mine(detection.RetinaNet):
        def train(self, mode=True):
            return super().train(mode)

    with pytest.raises(InputError, match=r"Mine\.train\. Subclass tpu_detection\.RetinaNet"):
        tpu_detection.from_torchvision(Mine(retinanet().backbone, 3))


def test_a_copy_for_torchvision_loses_no_method_unnoticed():
    def changed(name):
        return type("Mine", (tpu_detection.RetinaNet,), {name: lambda *_: None})(retinanet().backbone, 3)

    for name in ("losses", "detect", "normalize"):
        with pytest.raises(InputError, match=f"your Mine.{name}"):
            tpu_detection.to_torchvision(changed(name))
    assert type(tpu_detection.to_torchvision(changed("losses").eval())) is detection.RetinaNet
    model = retinanet()
    model.detect = lambda _: None
    with pytest.raises(InputError, match=r"your model\.detect"):
        tpu_detection.to_torchvision(model)


@pytest.mark.parametrize("part", ["rpn.head", "roi_heads.mask_predictor"])
def test_a_hook_or_patch_runs_on_a_head_that_has_a_shortcut(part):
    model, calls = tiny_model(), []
    head = model.get_submodule(part)
    with head.register_forward_hook(lambda *_: calls.append("hook")):
        model(*batch())
    head.forward = lambda maps: calls.append("patch") or type(head).forward(head, maps)
    model(*batch())
    assert calls == ["hook", "patch"]


@pytest.mark.parametrize("part", ["rpn", "roi_heads"])
def test_a_stage_in_eval_mode_gives_no_losses(part):
    model = tiny_model()
    getattr(model, part).eval()
    assert list(model(*batch())) == list(tpu_detection.to_torchvision(model)(*batch()))


def test_a_stock_sampler_assigned_later_takes_effect():
    model, sizes = tiny_model(), []
    model.roi_heads.fg_bg_sampler = _utils.BalancedPositiveNegativeSampler(5, 0.5)
    model.roi_heads.box_head.register_forward_hook(lambda _, __, output: sizes.append(len(output)))
    model(*batch())
    assert sizes == [2 * 5]


def test_a_grey_image_among_coloured_ones():
    model, (images, _) = retinanet().eval(), batch()
    torch.testing.assert_close(model([images[0], images[1][:1]]), model([images[0], images[1][[0, 0, 0]]]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "attempt",
    [
        lambda model, images: model.rpn(model.transform(images)[0], {}),
        lambda model, images: model.roi_heads({}, [], [], targets=None),
        lambda model, images: torch.onnx.export(model, (images,), io.BytesIO(), dynamo=False),
        lambda model, images: torch.export.export(model, (images,)),
        pytest.param(lambda model, images: torch.jit.script(model), marks=needs_torchscript),
    ],
)
def test_what_cannot_work_names_the_way_that_does(attempt):
    with pytest.raises(InputError, match="to_torchvision"):
        attempt(tiny_model().eval(), batch()[0])


def test_a_full_graph_on_lists_names_pad(xla):
    import torch_xla

    from tpu_detection.backend.xla import private

    model = retinanet().to(xla)
    try:
        with pytest.raises(InputError, match=r"model\.pad"):
            torch_xla.compile(model, full_graph=True)(*batch())
        assert private.execution_is_allowed()
    finally:
        torch_xla._XLAC._set_allow_execution(True)


def test_a_validation_loop_with_torchmetrics_compiles_once(xla):
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    metric = pytest.importorskip("torchmetrics.detection").MeanAveragePrecision().to(xla)
    model, batches = retinanet().eval(), [batch(counts, seed) for seed, counts in enumerate([(1, 2), (3, 0), (5, 4)])]
    with torch.no_grad():
        for images, targets in batches:
            for target, found in zip(targets, model(images), strict=True):
                count = len(target["boxes"])
                target.update(boxes=found["boxes"][:count], labels=found["labels"][:count])
        model.to(xla)
        with tpu_detection.audit(lines=False) as report:
            for images, targets in MpDeviceLoader(batches, xla):
                assert targets[0]["boxes"].device == xla
                metric.update(model(images), tpu_detection.to_host(targets))
            assert metric.compute()["mar_100"] > 0.9
    assert (report.compiles, report.fallback_count) == (1, 0)
