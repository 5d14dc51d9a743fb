"""Neither garbage in padded slots nor a TPU's rounding of products may change a result."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.detectors import drawn, gradients_of, inference_step, model_with_every_head, photos, tiny_model, train_step
from tpu_detection import ImageBatch, Instances
from tpu_detection.data.loading.mask_rasters import RASTER
from tpu_detection.models.rcnn.masks import mask_targets
from tpu_detection.ops import pooling
from tpu_detection.ops.pyramid import Pyramid


def with_garbage(images, targets):
    pixels = images.pixels.clone()
    for image, (height, width) in zip(pixels, images.sizes, strict=True):
        image[:, height:], image[:, :, width:] = torch.nan, torch.inf

    def spoil(field):
        if field is None or field is targets.valid:
            return field
        spoilt = field.clone()
        spoilt[~targets.valid] = torch.nan if field.is_floating_point() else 200
        return spoilt

    return images._replace(pixels=pixels), Instances(*map(spoil, targets))


def test_garbage_changes_no_loss_gradient_or_detection(device):
    model = model_with_every_head()
    images, targets = model.pad(*drawn([(100, 200), (150, 160)], (3, 0)))
    targets = targets._replace(mask_windows=torch.tensor([0.0, 0, 160, 128]).repeat(2, 8, 1))
    step = train_step(model, device)

    def results(images, targets):
        return step(images, targets, lr=0.0).losses.cpu(), gradients_of(step)

    clean = results(images, targets)
    assert clean[0].min() > 0
    torch.testing.assert_close(
        results(*with_garbage(images, targets)), clean, rtol=0, atol=1e-6 * (device.type == "cuda")
    )
    if device.type not in ("xla", "tpu"):
        infer = inference_step(model, device)
        torch.testing.assert_close(infer(with_garbage(images, targets)[0]), infer(images), rtol=0, atol=0)


def test_garbage_proposals_change_no_detection(device):
    model = tiny_model().eval()
    images = model.pad(photos()[0])[0]
    with torch.no_grad():
        features = model.backbone(model.normalize(images))
        proposals = model.rpn(images, Pyramid.of(features))[0]
        proposals = proposals._replace(valid=proposals.valid & (torch.arange(30) % 2 == 0))
        features = Pyramid.of({name: each.to(device) for name, each in features.items()})
        spoilt = proposals._replace(boxes=torch.where(proposals.valid[..., None], proposals.boxes, torch.nan))
        heads, results = model.roi_heads.to(device), []
        for each in (proposals, spoilt):
            found = heads(images.to(device), features, each.to(device))
            results.append(found.masks.cpu())
    assert results[0].isfinite().all()
    assert torch.equal(*results)


class RoundedProducts(TorchDispatchMode):
    """Rounds the operands of every matrix product to bf16, as a TPU does."""

    PRODUCTS = frozenset(["mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution"])
    rounded = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in self.PRODUCTS:
            self.rounded += 1
            args = [each.bfloat16().float() if isinstance(each, torch.Tensor) else each for each in args]
        return func(*args, **(kwargs or {}))


def test_geometry_does_not_move_when_products_are_rounded(monkeypatch):
    """The layers' outputs are pinned, so whatever moves went through a product of our own."""
    monkeypatch.setattr(pooling, "pool_by_taps", pooling.pool_by_products)
    monkeypatch.setattr("tpu_detection.ops.top_k.is_static", lambda device: True)
    model = tiny_model(classes=300, min_size=640, max_size=1024, rpn_batch_size_per_image=100_000)
    model.object_slots = 512
    images, targets = model.pad(*drawn([(640, 1024)], (280,), classes=300))

    def pin(layer):
        first = {}
        layer.register_forward_hook(lambda layer, _, output: first.setdefault(layer.training, output))

    pin(model.rpn.head)
    pin(model.roi_heads.box_predictor)

    def results():
        with torch.no_grad():
            found, losses = model.eval()(images), model.train()(images, targets)
        return found.boxes, found.labels, found.scores, losses.pop("loss_mask"), losses

    exact = results()
    with RoundedProducts() as mode:
        rounded = results()
    assert mode.rounded > 0 and exact[3] != rounded[3]
    assert exact[0].max() > 512
    torch.testing.assert_close((*rounded[:3], rounded[4]), (*exact[:3], exact[4]), rtol=0, atol=0)


def test_a_mask_in_a_window_gives_the_targets_of_the_whole_mask():
    mask = torch.zeros(1, 1, 300, 400, dtype=torch.uint8)
    mask[..., 210:, 150:230] = 255
    images = ImageBatch(torch.zeros(1, 3, 300, 400), torch.tensor([[290, 400]]))
    boxes = torch.tensor([[[140.5, 200.2, 240.0, 290.0], [100.0, 150.0, 300.0, 280.0], [160.0, 220.0, 170.0, 231.0]]])
    whole = Instances(boxes[:, :1], torch.ones(1, 1, dtype=torch.bool), masks=mask)
    window = whole._replace(
        masks=mask[..., 188 : 188 + RASTER, 130 : 130 + RASTER],
        mask_windows=torch.tensor([[[130.0, 188, 130 + RASTER, 188 + RASTER]]]),
    )
    matches = torch.zeros(1, 3, dtype=torch.int32)
    torch.testing.assert_close(*(mask_targets(images, gt, matches, boxes, (28, 28)) for gt in (window, whole)))
