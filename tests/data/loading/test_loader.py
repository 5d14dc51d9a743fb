import itertools
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.tiny_runs import saved_tensors
from tpu_detection import InputError, InputSpec
from tpu_detection.config import AugmentConfig
from tpu_detection.core.rle import MaskCrop
from tpu_detection.data.augmentation.augmenter import Augmenter
from tpu_detection.data.loading import loader, workers
from tpu_detection.data.loading.batch_maker import BatchMaker
from tpu_detection.data.loading.batch_order import BatchOrder
from tpu_detection.data.loading.examples import Example
from tpu_detection.process.prefetch import prefetch

WIDE, TALL = (32, 64), (64, 32)
CANVASES = [WIDE, TALL, WIDE, WIDE, TALL, WIDE, WIDE]
WHOLE = [range(2)]
AUGMENT = Augmenter(AugmentConfig(scale_jitter=(0.5, 1.0), color_jitter=0.3), InputSpec((24, 32), 64))


def example(index, objects=1):
    generator = torch.Generator().manual_seed(index)
    image = torch.randint(256, (3, *CANVASES[index]), generator=generator, dtype=torch.uint8)
    return Example(image, torch.tensor([[2.0, 3, 20, 30]] * objects), torch.ones(objects))


def load_batches(read, steps, order=None, parts=WHOLE, workers=0):
    """Load batches with two object slots. `read` gets an image's index."""
    order = order or BatchOrder(CANVASES, 2, 0)
    records = [SimpleNamespace(index=index, path=f"{index}.png") for index in range(99)]
    make = BatchMaker(lambda record: read(record.index), AUGMENT, order.seed, [2])
    return loader.load_batches(make, records, order, steps, parts, workers)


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
        *_, ((images, targets),) = load_batches(example, steps, BatchOrder(CANVASES, 2, seed))
        return images.pixels.tolist(), targets.boxes.tolist()

    assert last_batch(range(10), seed=0) == last_batch(range(9, 10), seed=0) != last_batch(range(10), seed=1)


def test_the_parts_of_a_batch_add_up_to_it():
    def pixels(*parts):
        (padded,) = load_batches(example, range(3, 4), BatchOrder(CANVASES, 4, 0), parts)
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

    for ((images, _),) in load_batches(load, range(200), order):
        alive[next(numbers)] = images.pixels
        assert len(alive) < 50
    assert len(order._epochs) == 1


def test_augmentation_adds_no_shape():
    batches = load_batches(example, range(20))
    shapes = {(images.pixels.shape, targets.boxes.shape) for ((images, targets),) in batches}
    assert shapes == {((2, 3, *WIDE), (2, 2, 4)), ((2, 3, *TALL), (2, 2, 4))}


def test_more_objects_than_slots_gives_more_slots():
    (((_, targets),),) = load_batches(lambda index: example(index, 5), range(1))
    assert targets.valid.sum(dim=1).tolist() == [5, 5]


def test_an_error_in_a_thread_arrives_in_order_and_ends_the_threads():
    results = prefetch(lambda number: 6 // number, [3, 2, 0, 1])
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert not [thread for thread in threading.enumerate() if "tpu-detection-loader" in thread.name]


def test_workers_give_the_threads_batches_and_then_an_error_as_it_was_raised():
    def read(index):
        if index == 6:
            raise InputError("6.png is damaged.")
        image = torch.randint(256, (3, 200, 200), generator=torch.Generator().manual_seed(index), dtype=torch.uint8)
        return Example(image, torch.tensor([[2.0, 3, 20, 30]]), torch.ones(1), [MaskCrop.of(image[0].numpy() > 99)])

    def batches(workers):
        order, found, previous = BatchOrder([(160, 160)] * 41, 2, 0), [], []
        with pytest.raises(InputError, match=r"^6\.png is damaged\. Or go on without such images, with --skip-bad"):
            for parts in load_batches(read, range(21), order, [range(1), range(1, 2)], workers):
                time.sleep(0.02)  # The workers run as far ahead as they may, and must leave the last step alone.
                found += [(images.pixels.clone(), targets.masks.clone(), targets.boxes) for images, targets in previous]
                previous = parts
        assert len(found) > 16
        return found

    state = torch.get_rng_state()
    torch.testing.assert_close(batches(2), batches(0), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


def numbered_batches(read, count):
    batches = load_batches(read, range(8), workers=count)
    return [(images.pixels.clone(), targets.boxes) for ((images, targets),) in batches]


def test_a_worker_that_dies_or_hangs_costs_no_batch(tmp_path, monkeypatch, caplog):
    reads = itertools.count()

    def read(index):
        if next(reads) == 2:  # In its second batch, for which a worker has no time to start.
            (tmp_path / str(os.getpid())).touch()
            for number in [signal.SIGKILL, signal.SIGSTOP][len(list(tmp_path.iterdir())) - 1 :]:
                signal.raise_signal(number)
        return example(index)

    ask = workers._Worker.ask
    monkeypatch.setattr(workers._Worker, "ask", lambda self, task, _: ask(self, task, 2))
    torch.testing.assert_close(numbered_batches(read, 1), numbered_batches(example, 0), rtol=0, atol=0)
    assert "ended by signal 9" in caplog.text and "gave no batch" in caplog.text
    assert not [each for each in tmp_path.iterdir() if Path("/proc", each.name).exists()]


def test_a_batch_that_ends_every_worker_is_named(monkeypatch):
    monkeypatch.setattr(workers, "_PROGRAM", "raise SystemExit(7)")
    with pytest.raises(
        InputError, match=r"3 loader workers .* step 1 \(\d\.png, \d\.png\)\. The last exited with status 7"
    ):
        numbered_batches(example, 1)


def test_without_shared_memory_the_batches_are_the_same(monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def refused(_, allocate=workers.nameless_file):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
        try:
            return allocate(2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(workers, "nameless_file", refused)
    torch.testing.assert_close(numbered_batches(example, 1), numbered_batches(example, 0), rtol=0, atol=0)


def test_a_thread_that_hangs_is_named(monkeypatch):
    monkeypatch.setattr(loader, "_THREADS_PATIENCE", 0.01)
    monkeypatch.setattr("tpu_detection.process.prefetch._ENDING_SECONDS", 0)
    released = threading.Event()
    with pytest.raises(InputError, match=r"step 1 \(\d\.png, \d\.png\) has hung"):
        numbered_batches(lambda index: released.wait() and example(index), 0)
    hung = [thread for thread in threading.enumerate() if "tpu-detection-loader" in thread.name]
    released.set()
    for thread in hung:
        thread.join()
    assert hung and all(thread.daemon for thread in hung)


def test_threads_take_over_where_workers_cannot_be_used(caplog):
    lock = threading.Lock()
    assert next(load_batches(lambda at: lock and example(at), range(1), workers=1))
    assert "cannot be sent to worker processes" in caplog.text


UNGUARDED_SCRIPT = """
import os, signal, sys, torch
from tests.tiny_runs import tiny_config
import tpu_detection
from tpu_detection.training import schedule

print("the script ran", flush=True)
TRAINER = os.getpid()

class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        if os.getpid() != TRAINER:
            assert "torch_xla" not in sys.modules
            print("worker", os.getpid(), flush=True)
        return torch.rand(3, 64, 96), {"boxes": torch.tensor([[5.0, 5, 40, 40]]), "labels": torch.tensor([1])}

def rate(config, step, *rest, rate=schedule.learning_rate):
    if step == 1 and sys.argv[2] != "none":
        os.killpg(0, signal.SIGTERM) if sys.argv[2] == "term" else os.kill(os.getpid(), signal.SIGKILL)
    return rate(config, step, *rest)

schedule.learning_rate = rate
config = tiny_config("fasterrcnn", data={"workers": 1}, train={"epochs": 2, "max_steps": 4})
tpu_detection.train(Noise(), sys.argv[1], config=config, device="cpu")
"""


@pytest.mark.slow
def test_workers_need_no_guard_resume_exactly_and_die_with_their_parent(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)

    def run(name, stop):
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
        command = [sys.executable, tmp_path / "script.py", tmp_path / name, stop]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True)
        assert done.stdout.count("the script ran") == 1
        return done

    assert [run("stopped", "term").returncode, run("stopped", "none").returncode] == [128 + signal.SIGTERM, 0]
    assert run("whole", "none").returncode == 0
    torch.testing.assert_close(*(saved_tensors(tmp_path / each, 4) for each in ("stopped", "whole")), rtol=0, atol=0)
    status = Path("/proc", str(int(run("killed", "kill").stdout.split()[-1])), "status")
    time.sleep(1)  # Its output has closed, so it is ending.
    assert not status.exists() or "zombie" in status.read_text()
