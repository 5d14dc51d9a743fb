from functools import partial

import pytest
import torch
import torchvision

import tpu_detection
from tpu_detection import InputError, ops
from tpu_detection.ops import pooling
from tpu_detection.ops.plane import pack

ODD_BOXES = [
    [5, 5, 5, 5],  # empty
    [20, 18, 8, 6],  # inverted
    [-30, -20, -10, -5],  # off the image
    [-9, -7, 12, 11],
    [50, 30, 90, 70],
    [-500, -700, 900, 800],  # far more samples than cells
    [0, 0, 62, 46],
    [-2, -2, 0, 0],
    [62, 46, 64, 48],
]


def scene(count=40, shape=(2, 3, 23, 31), dtype=torch.float32):
    torch.manual_seed(0)
    corner = torch.rand(count, 2) * 50
    boxes = torch.cat([torch.cat([corner, corner + torch.rand(count, 2) * 30], 1), torch.tensor(ODD_BOXES)])
    rois = torch.cat([torch.randint(shape[0], (len(boxes), 1)), boxes], 1)
    return torch.randn(shape, dtype=dtype), rois.to(dtype)


def value_and_gradients(function, features, device):
    features = [each.detach().to(device).requires_grad_() for each in features]
    pooled = function(*features)
    weights = torch.rand(pooled.shape, generator=torch.Generator().manual_seed(1)) - 0.5
    gradients = torch.autograd.grad(pooled, features, weights.to(device))
    tpu_detection.backend.mark_step(torch.device(device))
    return [each.detach().cpu() for each in (pooled, *gradients)]


def assert_matches(call, features, device):
    """Compare `call(library, device, *features)` of our ops on the device with that of torchvision's on the CPU."""
    with tpu_detection.audit(lines=False) as report:
        found = value_and_gradients(partial(call, ops, device), features, device)
    expected = value_and_gradients(partial(call, torchvision.ops, "cpu"), features, "cpu")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert report.fallback_count == 0, str(report)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(("ratio", "size", "shape"), [(2, 7, (2, 3, 23, 31)), (-1, (3, 5), (3, 2, 31, 23))])
def test_matches_torchvision(device, aligned, ratio, size, shape):
    features, rois = scene(shape=shape)
    assert_matches(lambda lib, on, x: lib.roi_align(x, rois.to(on), size, 0.5, ratio, aligned), [features], device)


def test_far_cells_of_a_large_map_and_a_scale_that_rounds(device):
    features, rois = scene(shape=(1, 2, 200, 336))
    rois = rois[:40] * 15
    assert_matches(lambda lib, on, x: lib.roi_align(x, rois.to(on), 7, 0.3, 3, True), [features], device)


def test_a_list_of_boxes_in_chunks(device, monkeypatch):
    monkeypatch.setattr(pooling, "_PRODUCT_BYTES", 120_000)
    monkeypatch.setattr(pooling, "_TAPS", 5000)
    features, rois = scene(shape=(3, 2, 23, 31))
    boxes = [rois[:9, 1:], rois[:0, 1:], rois[9:, 1:]]
    assert_matches(lambda lib, on, x: lib.RoIAlign((4, 2), 0.5, 2)(x, [b.to(on) for b in boxes]), [features], device)


@pytest.mark.parametrize("image", [(448, 640), (640, 448)])
def test_pyramid(device, image):
    torch.manual_seed(0)
    features = [torch.randn(2, 3, image[0] // stride, image[1] // stride) for stride in (4, 8, 16, 32)]
    on_boundaries = torch.tensor([[0.0, 0, side, side] for side in (111.99, 112, 223.99, 224, 447.99, 448)])
    boxes = [scene()[1][:40, 1:] * 9, torch.cat([on_boundaries, torch.tensor([[5.0, 5, 5, 5], [-90, -9, -4, 30]])])]

    def pooled(lib, on, *maps):
        pooler = lib.MultiScaleRoIAlign(list("0123"), 7, 2)
        return pooler(dict(zip("0123", maps, strict=True)), [each.to(on) for each in boxes], [image] * 2)

    assert_matches(pooled, features, device)


@pytest.mark.parametrize("as_list", [False, True])
def test_no_boxes(device, as_list):
    features = scene()[0].to(device).requires_grad_()
    boxes = [torch.zeros(0, 4).to(device)] * 2 if as_list else torch.zeros(0, 5).to(device)
    pooled = ops.roi_align(features, boxes, (2, 3))
    pooled.sum().backward()
    assert pooled.cpu().shape == (0, 3, 2, 3)
    assert not features.grad.cpu().any()


@pytest.mark.parametrize("ratio", [2, -1])
def test_gradcheck(ratio):
    features, rois = scene(count=3, shape=(2, 1, 6, 7), dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x: ops.roi_align(x, rois, 2, 0.1, ratio), features.requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_pools_in_float32_and_keeps_the_type(device, dtype):
    features, rois = scene()
    features = features.to(dtype)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        pooled = ops.roi_align(features.to(device), rois.to(device), 3, 0.5)
    expected = torchvision.ops.roi_align(features.float(), rois, 3, 0.5).to(dtype)
    torch.testing.assert_close(pooled.cpu(), expected)


@pytest.mark.parametrize("ratio", [2, -1])
def test_gradients_are_bit_identical_in_deterministic_mode(device, ratio, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    features, rois = scene(count=2000)
    torch.use_deterministic_algorithms(True)
    try:
        runs = [
            value_and_gradients(lambda x: ops.roi_align(x, rois.to(device), 3, 0.5, ratio), [features], device)
            for _ in range(3)
        ]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(run[1], runs[0][1]) for run in runs)


@pytest.mark.parametrize(("dtype", "zero_point"), [(torch.int8, -20), (torch.uint8, 131)])
def test_quantized_is_within_half_a_step(device, dtype, zero_point):
    features, rois = scene()
    integers = torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, features.shape, dtype=dtype)
    with tpu_detection.audit(lines=False) as report:
        pooled = ops.quantized_roi_align(
            integers.to(device), rois.to(device), 4, 0.5, -1, True, scale=0.1, zero_point=zero_point
        ).cpu()
    expected = torchvision.ops.roi_align((integers.float() - zero_point) * 0.1, rois, 4, 0.5, -1, True)
    assert (pooled.dtype, report.fallback_count) == (dtype, 0)
    torch.testing.assert_close((pooled.float() - zero_point) * 0.1, expected, rtol=0, atol=0.0501)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32])
def test_quantized_tensors(dtype):
    features, rois = scene()
    features = torch.quantize_per_tensor(features, 0.05, 10, dtype)
    rois = torch.quantize_per_tensor(rois[:40], 1.0, 0, dtype)
    pooled = ops.roi_align(features, rois, 4, 0.5, 2)
    expected = torchvision.ops.roi_align(features.dequantize(), rois.dequantize(), 4, 0.5, 2)
    assert (pooled.dtype, pooled.q_scale(), pooled.q_zero_point()) == (dtype, 0.05, 10)
    torch.testing.assert_close(pooled.dequantize(), expected, rtol=0, atol=0.0251)


@pytest.mark.parametrize(
    ("boxes", "size", "message"),
    [
        (torch.zeros(3, 4), 2, r"one \[K, 5\] tensor"),
        ([torch.zeros(3, 5)], 2, r"an \[L, 4\] tensor"),
        ([torch.zeros(1, 4)] * 3, 2, "list for 3 images, but input has 2"),
        (torch.tensor([[2.0, 0, 0, 1, 1]]), 2, "names image 2"),
        (torch.zeros(3, 5), (2, 0), "output_size"),
    ],
)
def test_bad_arguments_are_named(boxes, size, message):
    with pytest.raises(InputError, match=message):
        ops.roi_align(scene()[0], boxes, size)


def test_an_unknown_image_index_shows_as_nan_on_a_tpu(chip):
    rois = torch.tensor([[2.0, 0, 0, 1, 1], [1.0, 0, 0, 1, 1]])
    pooled = ops.roi_align(scene()[0].to(chip), rois.to(chip), 2).cpu()
    assert pooled[0].isnan().all() and pooled[1].isfinite().all()


@pytest.mark.parametrize("shape", [(2, 3, 23, 31), (6, 3, 31, 23)])
def test_the_bf16_kernel_for_tpus_agrees_with_the_kernel_for_cpus(chip, shape, monkeypatch):
    monkeypatch.setattr(pooling, "_TILE_BYTES", 8000)
    features, rois = scene(shape=shape)
    boxes, level = rois[:48, 1:].reshape(shape[0], -1, 4), torch.arange(48, dtype=torch.int32).view(shape[0], -1) % 2

    def on(device, dtype):
        def run(*maps):
            plane = pack([each.to(dtype) for each in maps])
            return pooling.pool(plane, [0.5, 0.25], boxes.to(device), level.to(device), (3, 5), 2).float()

        return value_and_gradients(run, [features, features[:, :, ::2, ::2]], device)

    for rounded, exact in zip(on(chip, torch.bfloat16), on("cpu", torch.float32), strict=True):
        assert (rounded - exact).norm() < 0.01 * exact.norm()
