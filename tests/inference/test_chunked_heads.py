from dataclasses import replace

import pytest
import torch

from tests.detectors import drawn, model_with_every_head, tiny_model
from tests.tiny_runs import in_new_process, output_of
from tpu_detection import MaskRCNN, Predictor
from tpu_detection.inference.chunked_heads import CHUNK_SLOTS, can_chunk
from tpu_detection.inference.step import InferenceStep
from tpu_detection.runtime.audit import audit
from tpu_detection.runtime.device import open_device
from tpu_detection.runtime.hosts import Hosts

SLOTS = CHUNK_SLOTS + 4
CROWDED = {"box_detections_per_img": SLOTS, "box_nms_thresh": 0.9}


def compare_with_one_program(device_name):
    model = model_with_every_head(**CROWDED).eval()
    crowded = model.pad(drawn([(120, 150), (90, 150)], [2, 3])[0])[0]
    # An image of one pixel has room for few boxes.
    mixed, sparse = (crowded._replace(sizes=torch.tensor(sizes).int()) for sizes in ([[1, 1], [96, 160]], [[1, 1]] * 2))
    batches = [crowded, sparse, mixed, crowded._replace(sizes=crowded.sizes * 0)]
    expected = list(map(InferenceStep(model, open_device("cpu", "fp32")), batches))
    filled = [int(each.valid.sum(1).max()) for each in expected]
    assert filled[0] == filled[2] == SLOTS and 0 == filled[3] < filled[1] <= CHUNK_SLOTS
    step = InferenceStep(model, open_device(device_name, "fp32"), chunked=True)
    results = []
    with audit(lines=False) as report:
        for batch in batches:
            results.append(step(batch))
            report.step()
    assert [(each.compiles, each.executions) for each in report.steps] == [(2, 3), (0, 2), (0, 3), (0, 1)]
    assert report.fallback_count == 0
    for found, whole in zip(results, expected, strict=True):
        assert found.valid.sum(1).tolist() == whole.valid.sum(1).tolist()
        for name in ("boxes", "labels", "scores", "masks", "keypoints") if whole.valid.any() else ():
            ours, theirs = getattr(found, name)[found.valid], getattr(whole, name)[whole.valid]
            torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)


def test_the_heads_run_once_for_each_filled_chunk_with_the_same_results(chip):
    compare_with_one_program(chip.type)


@pytest.mark.slow
def test_the_feature_maps_stay_split_between_two_chips(xla):
    output_of(in_new_process(compare_with_one_program, "xla", CPU_NUM_DEVICES="2"))


def test_a_host_without_detections_runs_as_many_chunks_as_the_others(xla):
    class BesideAFullHost(Hosts):
        def most(self, filled):
            return [max(filled, SLOTS)]

    model = tiny_model(**CROWDED, box_score_thresh=1.0).eval()
    step = InferenceStep(model, replace(open_device("xla"), hosts=BesideAFullHost()), chunked=True)
    with audit(lines=False) as report:
        found = step(model.pad([torch.zeros(3, 120, 150)])[0])
        report.step()
    assert report.steps[0].executions == 3 and not found.valid.any()


def test_code_of_the_users_that_sees_the_detections_keeps_the_one_program():
    class Own(MaskRCNN):
        pass

    plain, subclassed, hooked, patched = (tiny_model(**CROWDED) for _ in range(4))
    subclassed.__class__ = Own
    hooked.roi_heads.register_forward_hook(lambda *_: None)
    patched.detect = patched.detect
    assert can_chunk(plain)
    assert not any(map(can_chunk, [subclassed, hooked, patched, tiny_model("box", **CROWDED)]))


def test_predict_runs_the_heads_in_chunks(xla):
    predictor = Predictor(tiny_model(**CROWDED), score_threshold=0, device="xla")
    with audit(lines=False) as report:
        (found,) = predictor(drawn([(120, 150)], [2])[0])
        report.step()
    assert report.steps[0].executions == 3 and found.masks.shape == (SLOTS, 120, 150)
