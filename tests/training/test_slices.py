"""Several chips, as devices of XLA's CPU backend, and several hosts, as local processes."""

import json
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.tiny_runs import (
    in_new_process,
    logged_losses,
    output_of,
    saved_tensors,
    signal_at_step,
    tiny_config,
    tiny_shapes,
)
from tpu_detection import InputError, audit, train
from tpu_detection.cli import main
from tpu_detection.data.synthetic import write_shapes
from tpu_detection.inference import ready_detector
from tpu_detection.inference.batching import PaddedPredictor
from tpu_detection.inference.scoring import evaluate
from tpu_detection.inference.step import InferenceStep
from tpu_detection.models.build import build_model
from tpu_detection.ops import pooling
from tpu_detection.ops.plane import pack
from tpu_detection.runtime import batch_layout
from tpu_detection.runtime.device import Device, open_device
from tpu_detection.runtime.hosts import Hosts
from tpu_detection.runtime.program import Program
from tpu_detection.training import schedule
from tpu_detection.training.planning import target as planning_target
from tpu_detection.training.step import TrainStep

# Without weights the backbone has batch norm, which must see the whole batch.
CONFIG = tiny_config(
    train={"batch_size": 4, "epochs": 2, "max_steps": 4, "eval_every": 2},
    augment={"scale_jitter": (0.5, 1.5), "color_jitter": 0.2},
    optimizer={"clip_norm": 10, "lr": 1e-3},
)


def assert_trained_alike(many, one):
    """Check that two runs of CONFIG have the same losses, weights and detections."""
    assert logged_losses(many) == pytest.approx(logged_losses(one), abs=1e-4)
    torch.manual_seed(0)
    start, ours, expected = build_model(CONFIG, 4).state_dict(), saved_tensors(many, 4), saved_tensors(one, 4)
    for key, value in start.items():
        # A norm's weight of 1 moves by only a few steps of float32, and may round to either neighbour.
        rounding = torch.finfo().eps / 2 * expected[key].float().norm()
        error, moved = (ours[key] - expected[key]).float().norm(), (expected[key] - value).float().norm()
        assert error <= 0.01 * moved + rounding, key
    found, wanted = (json.loads((run / "results.json").read_text()) for run in (many, one))
    assert [each["image_id"] for each in found] == [each["image_id"] for each in wanted] != []
    assert [each["score"] for each in found] == pytest.approx([each["score"] for each in wanted], abs=1e-4)


def train_on_chips(data, out, stop_at):
    schedule.learning_rate = signal_at_step(int(stop_at), lambda: signal.raise_signal(signal.SIGTERM))
    with audit(lines=False) as report:
        try:
            train(data, out, config=CONFIG, device="xla")
        finally:
            print("compiles", report.compiles)
    assert main(["predict", "--checkpoint", out, data, "--out", f"{out}/found", "--device", "xla"]) == 0


@pytest.mark.slow
def test_two_chips_and_then_four_train_as_one_does(xla, tmp_path):
    data, one, many = tiny_shapes(tmp_path / "data"), tmp_path / "one", tmp_path / "many"
    on_two = in_new_process(train_on_chips, data, many, 2, CPU_NUM_DEVICES="2")
    alone = train(data, one, config=CONFIG, device="xla")
    assert (alone["compiles"], alone["fallbacks"], alone["nonfinite_steps"], alone["devices"]) == (2, 0, 0, 1)
    assert "compiles 1\n" in output_of(on_two, 128 + signal.SIGTERM)
    output_of(in_new_process(train_on_chips, data, many, 0, CPU_NUM_DEVICES="4"))

    metrics = json.loads((many / "metrics.json").read_text())
    assert [metrics[key] for key in ("devices", "resumed_from_step", "compiles", "fallbacks")] == [4, 2, 2, 0]
    assert_trained_alike(many, one)
    assert len(json.loads((many / "found" / "predictions.json").read_text())["images"]) == 9


def pool_in_bf16():
    """Check the loop over each chip's images, which only a large model would otherwise reach."""
    pooling._TILE_BYTES = 8000
    device = open_device("xla", "bf16")
    torch.manual_seed(0)
    features, boxes = torch.randn(4, 3, 23, 31), (torch.rand(4, 20, 2, 2) * 23).sort(2).values.flatten(2)

    def pooled(features, boxes, level):
        features = features.detach().requires_grad_()
        values = pooling.pool(pack([features]), [1.0], boxes, level, (3, 5), 2)
        return values.detach(), *torch.autograd.grad(values, features, values.detach())

    def on_chips(features, *rest):
        with device.computing():
            return pooled(features.bfloat16(), *rest)

    inputs, program = (features, boxes, torch.zeros(4, 20, dtype=torch.int32)), Program(on_chips, [], device.torch)
    for found in [device.download(program(*device.upload(inputs))) for _ in range(2)]:
        for rounded, exact in zip(found, pooled(*inputs), strict=True):
            assert (rounded - exact).norm() < 0.01 * exact.norm()


def test_the_bf16_pooling_kernel_on_two_chips(xla):
    output_of(in_new_process(pool_in_bf16, CPU_NUM_DEVICES="2"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"batch_size": 2}, "set it to 8, and"), ({"batch_size": 24, "micro_batches": 2}, "set it to 16 or 32")],
)
def test_a_batch_that_does_not_divide_is_named(settings, message):
    with pytest.raises(InputError, match=f"does not divide among the 8 chips.*{message}"):
        batch_layout.images_per_chip(tiny_config(train=settings), 8)


def test_the_hosts_share_each_micro_batch():
    config = tiny_config(train={"batch_size": 16, "micro_batches": 2})
    devices = [Device("tpu", "bf16", torch.device("cpu"), 4, Hosts(index, 2)) for index in (0, 1)]
    positions = [batch_layout.host_positions(config, device) for device in devices]
    assert positions == [[range(4), range(8, 12)], [range(4, 8), range(12, 16)]]


class Growing(torch.utils.data.Dataset):
    """A data set that gives the second host more objects than there are slots, once planning has counted them."""

    def __init__(self, host):
        self.host, self.reads = host, 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.reads += 1
        count = 9 if self.host and self.reads > 10 else 1
        target = {"boxes": torch.tensor([[4.0, 4, 40, 40]] * count), "labels": torch.ones(count).long()}
        return torch.rand(3, 64, 96), target


def be_a_host(index, home):
    """Run one of two hosts in a folder of its own. No gradients pass between them: on a slice XLA does that."""
    home, index = Path(home), int(index)
    hosts = Hosts.connect(f"file://{home}/rendezvous", index, 2)
    for module in (planning_target, ready_detector):
        module.open_device = lambda *_, **__: replace(open_device("cpu"), chips=2, hosts=hosts)
    seen = {"programs": [], "pixels": [], "scored": []}
    for cls in (TrainStep, InferenceStep):

        def spy(self, images, *rest, call=cls.__call__, **options):
            seen["programs"].append([*images.pixels.shape, rest[0].valid.shape[1] if rest else 0])
            seen["pixels"] += images.pixels.sum((1, 2, 3)).tolist() if rest else []
            return call(self, images, *rest, **options)

        cls.__call__ = spy

    def noting(self, batch, canvas, call=PaddedPredictor._run):
        seen["scored"] += [each.key for each in batch if isinstance(each.key, int)]
        return call(self, batch, canvas)

    PaddedPredictor._run = noting
    own, data = home / f"host{index}", home / "data"
    config = tiny_config(train={"max_steps": None})
    original = schedule.learning_rate
    schedule.learning_rate = signal_at_step(2 * index, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(data, own / "run", config=config)
    schedule.learning_rate = original
    seen["metrics"] = train(data, own / "run", config=config)
    seen["first"] = {key: list(seen[key]) for key in ("pixels", "scored")}
    # The hosts' weights have drifted apart. Without its metrics, the run scores the first host's checkpoint again.
    (own / "run" / "metrics.json").unlink(missing_ok=True)
    assert evaluate.evaluate(own / "run", data)["box_ap"] == train(data, own / "run", config=config)["box_ap"]
    assert main(["predict", "--checkpoint", f"{own}/run", str(data), "--out", f"{own}/found"]) == 0
    with pytest.raises(InputError, match="other settings"):
        train(data, own / "run", config=config, seed=1)
    with pytest.raises(InputError, match="hosts differ"):
        train(data, own / "other", config=config, seed=index)
    train(Growing(index), own / "growing", config=tiny_config("fasterrcnn"))
    (home / f"seen{index}.json").write_text(json.dumps(seen))


def mixed_shapes(folder):
    """Write eleven images. Two tall and two wide ones are held out, so that the hosts' canvases differ."""
    tiny_shapes(folder, 11)
    write_shapes(folder.parent / "tall", 11, size=(96, 64))
    wide, tall = (json.loads((each / "annotations.json").read_text()) for each in (folder, folder.parent / "tall"))
    chosen = {1, 2, 3, 7}
    for image in tall["images"]:
        if image["id"] in chosen:
            (folder.parent / "tall" / image["file_name"]).replace(folder / image["file_name"])
            wide["images"][image["id"] - 1] = image
    objects = [each for each in wide["annotations"] if each["image_id"] not in chosen]
    objects += [each for each in tall["annotations"] if each["image_id"] in chosen]
    wide["annotations"] = [each | {"id": number} for number, each in enumerate(objects, 1)]
    (folder / "annotations.json").write_text(json.dumps(wide))


def test_two_hosts_run_the_same_programs_on_different_images_and_one_writes(tmp_path):
    mixed_shapes(tmp_path / "data")
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    for process in [in_new_process(be_a_host, index, tmp_path, **environment) for index in (0, 1)]:
        output_of(process)
    first, second = (json.loads((tmp_path / f"seen{index}.json").read_text()) for index in (0, 1))

    assert first["programs"] == second["programs"]
    for shape in [1, 3, 64, 96, 8], [1, 3, 96, 64, 8], [1, 3, 96, 64, 0], [1, 3, 64, 96, 16]:
        assert shape in first["programs"]
    assert all(ours != theirs for ours, theirs in zip(first["first"]["pixels"], second["first"]["pixels"], strict=True))
    # The validation images come first, and then the training images, whose labels are checked.
    scored = [(each["first"]["scored"][:2], sorted(each["first"]["scored"][2:])) for each in (first, second)]
    assert scored == [([1, 7], [2, 5, 8, 11]), ([4, 10], [3, 6, 9])]
    assert "in 7 images" in (tmp_path / "host0" / "run" / "report.html").read_text()
    assert first["metrics"] == second["metrics"] and first["metrics"]["resumed_from_step"] == 2
    assert not (tmp_path / "host1").exists()
    found = json.loads((tmp_path / "host0" / "found" / "predictions.json").read_text())["images"]
    assert len({each["path"] for each in found}) == len(found) == 11
