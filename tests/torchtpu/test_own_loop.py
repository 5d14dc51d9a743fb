"""Users who keep their own loop, on TorchTPU."""

import copy
import pickle

import pytest
import torch
import torchvision

import tpu_detection
from tests.detectors import assert_same_training, drawn, losses_and_gradients, tiny_model, varying_batch
from tests.families import retinanet, with_own_draws


@pytest.fixture
def fusing(tpu):
    """Apply the one line that the manual adds to a user's loop."""
    earlier, torch.tpu.eager_mode = torch.tpu.eager_mode, torch.tpu.EagerMode.DEFER_AND_FUSE
    yield
    torch.tpu.eager_mode = earlier


def test_the_tutorials_passes_are_four_programs_and_stop_compiling(tpu, fusing):
    model = with_own_draws(tiny_model()).to(tpu)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9, weight_decay=0.0005)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.001, total_iters=5)
    passes, updates = [], []
    with tpu_detection.audit() as report:
        for seed in range(7):
            loss = sum(model(*varying_batch(seed, tpu)).values())
            assert 0 < loss.item() < 20
            optimizer.zero_grad()
            loss.backward()
            passes.append(report.step())
            optimizer.step()
            warm_up.step()
            updates.append(report.step())
        for seed in range(3):
            with torch.inference_mode():
                found = model.eval()([image.to(tpu) for image in drawn([(80, 120 + seed)], (2,), seed=seed)[0]])
            assert found[0]["masks"].shape == (6, 1, 80, 120 + seed)
            assert (report.step().compiles, report.steps[-1].executions) == (int(seed == 0), 1)
    assert all(2 <= each.executions <= 4 for each in passes), str(report)
    assert not any(each.compiles for each in (*passes[2:], *updates[2:])), str(report)


def test_weighted_losses_accumulated_gradients_and_new_weights_are_the_cpus(tpu):
    def gradients(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for seed in range(3):
            optimizer.step()
            optimizer.zero_grad()
            first, second = (model(*drawn([(100, 125)], (2,), seed=each)) for each in (seed, seed + 9))
            (3 * first["bbox_regression"] + first["classification"] + second["bbox_regression"] / 2).backward()
        return {}, {name: each.grad.cpu() for name, each in model.named_parameters()}

    assert_same_training(gradients(retinanet().to(tpu)), gradients(retinanet()))


def test_a_model_that_is_changed_between_calls_is_traced_again(tpu):
    ours, plain, batch = retinanet().to(tpu), retinanet(), drawn([(100, 125)], (2,))
    for _ in range(2):
        ours(*batch)
    for model in (ours, plain):
        model.backbone.requires_grad_(False)
        model.proposal_matcher.high_threshold = 0.45
    found = losses_and_gradients(ours, *batch)
    assert_same_training(found, losses_and_gradients(plain, *batch))
    assert not any(name.startswith("backbone") for name in found[1])
    assert pickle.loads(pickle.dumps(copy.deepcopy(ours).cpu())).proposal_matcher.high_threshold == 0.45


def test_batch_norm_keeps_its_statistics_and_a_saved_copy_stays(tpu, fusing):
    def statistics(device):
        model = retinanet()
        model.backbone.body["0"].insert(1, torch.nn.BatchNorm2d(8))
        live = model.to(device).state_dict()
        for seed in range(4):
            if seed == 2:
                saved = copy.deepcopy(model.state_dict())
            with tpu_detection.audit(lines=False) as report:
                sum(model(*drawn([(100, 125)], (2,), seed=seed)).values()).backward()
        assert report.steps[0].executions <= 4 + 1  # One more adds up the gradients, which are never reset here.
        return [{key: each.cpu() for key, each in state.items() if "body.0.1" in key} for state in (live, saved)]

    torch.testing.assert_close(statistics(tpu), statistics("cpu"))


def test_a_hook_sees_every_call_and_real_values(tpu, fusing):
    model, seen = retinanet().eval().to(tpu), []
    model.backbone.register_forward_hook(lambda _, __, maps: seen.append(maps["0"]))
    with torch.no_grad():
        for seed in range(3):
            model(drawn([(100, 125)], (1,), seed=seed)[0])
    assert len({each.cpu().sum().item() for each in seen}) == 3


def test_the_patch_gives_torchvisions_ops_a_kernel(tpu):
    def run(device):
        torch.manual_seed(0)
        features = torch.randn(2, 3, 9, 9).to(device).requires_grad_()
        rois = torch.tensor([[0.0, 1, 1, 6, 7], [1, 1, 1, 6, 6], [1, 5, 5, 9, 9]]).to(device)
        boxes, scores, groups = rois[:, 1:], torch.rand(3).to(device), torch.tensor([0, 1, 1]).to(device)
        pooled = torchvision.ops.roi_align(features, rois, 2)
        pooled.sum().backward()
        kept = torchvision.ops.nms(boxes, scores, 0.5), torchvision.ops.batched_nms(boxes, scores, groups, 0.5)
        return [each.detach().cpu() for each in (pooled, features.grad, *kept)]

    with pytest.raises(RuntimeError, match="not implemented"):
        run(tpu)
    tpu_detection.patch_torchvision()
    torch.testing.assert_close(run(tpu), run("cpu"))
