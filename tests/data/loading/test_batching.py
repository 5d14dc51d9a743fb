import itertools
import threading
import weakref
from collections import Counter

import pytest
import torch

from tpu_detection import InputSpec
from tpu_detection.config import AugmentConfig
from tpu_detection.data.loading.augment import Augmenter
from tpu_detection.data.loading.batching import BatchOrder, load_batches, prefetch
from tpu_detection.data.loading.examples import Example

WIDE, TALL = (32, 64), (64, 32)
CANVASES = [WIDE, TALL, WIDE, WIDE, TALL, WIDE, WIDE]
WHOLE = [range(2)]
AUGMENT = Augmenter(AugmentConfig(scale_jitter=(0.5, 1.0), color_jitter=0.3), InputSpec((24, 32), 64))


def example(index, objects=1):
    generator = torch.Generator().manual_seed(index)
    image = torch.randint(256, (3, *CANVASES[index]), generator=generator, dtype=torch.uint8)
    return Example(image, torch.tensor([[2.0, 3, 20, 30]] * objects), torch.ones(objects))


def test_each_epoch_has_every_image_in_full_batches_of_one_canvas():
    order = BatchOrder(CANVASES, 3, seed=0)
    assert order.steps_per_epoch == 3
    epochs = [[order.batch(step) for step in range(first, first + 3)] for first in (0, 3, 6)]
    for epoch in epochs:
        seen = Counter(index for batch in epoch for index in batch.indices)
        assert seen.keys() == set(range(7)) and seen.total() == 9
        assert all(CANVASES[index] == batch.canvas for batch in epoch for index in batch.indices)
    assert epochs[0] != epochs[1] != epochs[2]


def test_a_batch_depends_only_on_the_seed_and_the_step():
    def last_batch(steps, seed):
        *_, ((images, targets),) = load_batches(example, AUGMENT, BatchOrder(CANVASES, 2, seed), steps, 2, WHOLE)
        return images.pixels.tolist(), targets.boxes.tolist()

    assert last_batch(range(10), seed=0) == last_batch(range(9, 10), seed=0) != last_batch(range(10), seed=1)


def test_the_parts_of_a_batch_add_up_to_it():
    def pixels(*parts):
        (padded,) = load_batches(example, AUGMENT, BatchOrder(CANVASES, 4, 0), range(3, 4), 2, parts)
        return torch.cat([images.pixels for images, _ in padded])

    assert torch.equal(pixels(range(4)), torch.cat([pixels(range(1), range(1, 2)), pixels(range(2, 4))]))


def test_the_loader_holds_no_more_in_later_epochs():
    order = BatchOrder(CANVASES, 2, 0)
    alive = weakref.WeakValueDictionary()
    numbers = itertools.count()

    def load(index):
        loaded = example(index)
        alive[next(numbers)] = loaded.image
        return loaded

    for ((images, _),) in load_batches(load, AUGMENT, order, range(200), 2, WHOLE):
        alive[next(numbers)] = images.pixels
        assert len(alive) < 50
    assert len(order._epochs) == 1


def test_augmentation_adds_no_shape():
    batches = load_batches(example, AUGMENT, BatchOrder(CANVASES, 2, 0), range(20), 2, WHOLE)
    shapes = {(images.pixels.shape, targets.boxes.shape) for ((images, targets),) in batches}
    assert shapes == {((2, 3, *WIDE), (2, 2, 4)), ((2, 3, *TALL), (2, 2, 4))}


def test_more_objects_than_slots_gives_more_slots(caplog):
    order = BatchOrder(CANVASES, 2, 0)
    (((_, targets),),) = load_batches(lambda index: example(index, 5), AUGMENT, order, range(1), 2, WHOLE)
    assert targets.valid.sum(dim=1).tolist() == [5, 5]
    assert "5 objects" in caplog.text


def test_an_error_in_a_thread_arrives_in_order_and_ends_the_threads():
    results = prefetch(lambda number: 6 // number, [3, 2, 0, 1])
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert not [thread for thread in threading.enumerate() if "tpu-detection-loader" in thread.name]
