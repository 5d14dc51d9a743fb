from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.tiny_runs import tiny_config, tiny_shapes
from tpu_detection import Example, InputError, InputSpec, Transform, train
from tpu_detection.config import AugmentConfig
from tpu_detection.core.rle import MaskCrop
from tpu_detection.data.augmentation.augmenter import Augmenter
from tpu_detection.data.augmentation.fingerprints import fingerprints
from tpu_detection.data.augmentation.user_transforms import UserTransform
from tpu_detection.data.loading.batch_maker import BatchMaker
from tpu_detection.data.loading.batch_order import BatchOrder
from tpu_detection.data.loading.loader import load_batches
from tpu_detection.models.build import build_model


def read(index):
    """The pixels equal the label. The second box is empty, as at the edge of a tile."""
    image, boxes = torch.full((3, 32, 32), index + 1).byte(), torch.tensor([[2.0, 3, 20, 30], [0, 0, 0, 0]])
    masks = [MaskCrop(np.ones((27, 18), bool), 3, 2), MaskCrop.of(np.zeros((32, 32)))]
    return Example(image, boxes, torch.full((2,), index + 1), masks)


def batches(transforms, steps=range(4), workers=0):
    augment = Augmenter(AugmentConfig(), InputSpec(32, 64), None, [UserTransform(each, 9) for each in transforms])
    order = BatchOrder([(32, 64)] * 9, 2, 0)
    loaded = load_batches(BatchMaker(read, augment, 0, [2]), range(9), order, steps, [range(2)], workers)
    return [(images.pixels.clone(), own.boxes, own.labels, own.masks.clone()) for ((images, own),) in loaded]


class Changed(Transform):
    def __init__(self, **fields):
        self.fields = fields

    def __call__(self, example, more, rng, step):
        return replace(example, **self.fields)


def side_by_side():
    """Like a class in a notebook, this one cannot be imported by a worker."""

    class SideBySide(Transform):
        extra_examples = 1

        def __call__(self, example, more, rng, step):
            both, shift = [example, *more], example.image.shape[2]
            boxes = torch.cat([example.boxes, more[0].boxes + torch.tensor([shift, 0, shift, 0])])
            masks = [
                np.pad(each.masks, [(0, 0), (0, 0), pad])
                for each, pad in zip(both, [(0, shift), (shift, 0)], strict=True)
            ]
            image, labels = torch.cat([each.image for each in both], 2), torch.cat([each.labels for each in both])
            return Example(image, boxes, labels, np.concatenate(masks))

    return SideBySide()


def test_extra_examples_depend_only_on_the_seed_and_the_step_and_reach_workers():
    made = batches([side_by_side()])
    for pixels, boxes, labels, masks in made:
        assert pixels[:, 0, 9].gather(1, boxes[..., 0].long()).equal(labels.byte())
        assert (masks.sum((2, 3)) == 27 * 18 * 255).all()
    assert len({int(label) for _, _, labels, _ in made for label in labels[:, 1]}) > 2
    torch.testing.assert_close(batches([side_by_side()], range(2, 4), workers=1), made[2:], rtol=0, atol=0)


def test_a_transform_that_changes_nothing_changes_no_batch():
    torch.testing.assert_close(batches([Changed()]), batches([]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"image": torch.zeros(3, 32, 32)}, "Return uint8"),
        ({"image": np.zeros((32, 32, 3), np.uint8)}, r"shape \[3, height, width\]"),
        ({"image": torch.zeros(3, 16, 16).byte()}, "the image's own height and width"),
        ({"labels": [1, 2]}, "one for each box"),
        ({"labels": [0]}, "background"),
        ({"labels": [10]}, "from 1 to 9"),
        ({"labels": ["cat"]}, "not an array of numbers"),
        ({"boxes": [[40, 0, 50, 9]]}, "outside its image"),
        ({"boxes": [[0.1, 0.1, 0.6, 0.9]]}, "normalised. Return them in pixels"),
        ({"boxes": [[30, 3, 12, 30]]}, "After a flip, swap"),
        ({"masks": None}, "has no 'masks'"),
    ],
)
def test_a_bad_result_names_its_transform(fields, message):
    with pytest.raises(InputError, match=f"transform Changed .*{message}"):
        batches([Changed(**fields)])


def test_a_fingerprint_follows_code_and_attributes_but_not_addresses():
    class Edited(Changed):
        def __call__(self, example, more, rng, step):
            return example

    Edited.__name__ = "Changed"

    def several():
        values = [1, 2, np.arange(9999), np.arange(9999) % 9998, read, batches, Changed(a=1), Changed(a=2), object()]
        return [Changed(), Edited(), *(Changed(value=each) for each in values)]

    first, second = several(), several()
    assert fingerprints(first) == fingerprints(second) and len(set(fingerprints(first))) == len(first)


def test_a_run_has_slots_for_extra_examples_and_resumes_only_with_its_transforms(tmp_path, caplog):
    data, out = tiny_shapes(tmp_path / "data"), tmp_path / "run"

    def run(transforms, out=out, config=None, **more):
        return train(data, out, config=config or tiny_config(), device="cpu", transforms=transforms, **more)

    assert " 8 object slots" in run([], dry_run=True)["plan"]
    assert " 16 object slots" in run([side_by_side()], dry_run=True)["plan"]
    assert run([side_by_side()]) == run([side_by_side()]) and "compiles again" not in caplog.text
    for others in ([], [Changed()]):
        with pytest.raises(InputError, match=r"augment\.transforms was .*SideBySide"):
            run(others)
    with pytest.raises(InputError, match=r"lists SideBySide-\w+, which a config cannot supply"):
        run([], tmp_path / "other", out / "config.yaml")
    with pytest.raises(InputError, match="Pass instances of a subclass"):
        run([Changed])


def test_slots_grow_for_a_transforms_objects_but_too_few_queries_are_refused(tmp_path, caplog):
    config, crowd = tiny_config("fasterrcnn"), Changed(boxes=[[1, 1, 9, 9]] * 9, labels=[1] * 9)
    model, data = build_model(config, 4, load_weights=False), tiny_shapes(tmp_path / "data")
    train(data, tmp_path / "run", model=model, max_steps=1, device="cpu", transforms=[crowd])
    assert "needs 16 object slots" in caplog.text
    model.most_objects = 4
    with pytest.raises(InputError, match="9 objects, and the model can learn only 4"):
        train(data, tmp_path / "other", model=model, max_steps=1, device="cpu", transforms=[crowd])
