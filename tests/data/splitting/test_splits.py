from pathlib import Path

import pytest

from tests.tiny_runs import tiny_config
from tpu_detection.core.records import Annotation, Record, Split
from tpu_detection.data.dataset import DataSet
from tpu_detection.data.splitting.holding_out import SplitRule
from tpu_detection.data.splitting.splits import train_val
from tpu_detection.errors import InputError


def split(numbers, labelled=None):
    objects = (Annotation(1, (0, 0, 5, 5), 25),)
    records = [
        Record(n, Path(f"{n:03}.jpg"), 9 + n, 9, objects if labelled is None or n in labelled else ()) for n in numbers
    ]
    return Split(tuple(records), ("cat",), (1,))


def divide(splits, **arguments):
    (parts,) = train_val([DataSet(Path("pets"), "coco", splits, (), False, False)], SplitRule(**arguments))
    return [[record.image_id for record in part.records] for part in parts]


def test_existing_splits_win():
    assert divide({"train": split([1]), "val": split([2]), "test": split([3])}, every=2) == [[1], [2]]
    assert divide({"train": split([1]), "val": split([2], labelled=[]), "test": split([3])}) == [[1], [3]]


def test_every_nth_in_sorted_order():
    assert divide({"train": split([5, 4, 3, 2, 1]), "test": split([9], labelled=[])}, every=4) == [[2, 3, 4], [1, 5]]


def test_a_seeded_split_depends_only_on_the_names_and_the_seed():
    train, val = divide({"all": split(range(100))}, seed=1)
    assert (sorted(train + val), len(val)) == (list(range(100)), 20)
    assert divide({"all": split(reversed(range(100)))}, seed=1) == [train, val]
    assert divide({"all": split(range(100))}, seed=2)[1] != val
    assert len(set(divide({"all": split(range(101))}, seed=1)[1]) - set(val)) <= 1


@pytest.mark.parametrize("labelled", [None, range(50), range(55)])
def test_the_limit_holds_out_fewer_of_the_same_images(labelled):
    splits = {"all": split(range(100), labelled)}
    train, val = divide(splits, limit=9)
    assert len(train) + len(val) == 100 and len(val) in (8, 9) and set(val) < set(divide(splits)[1])
    assert divide(splits, limit=21) == divide(splits)


def test_merged_sets_share_the_limit():
    sets = [
        DataSet(Path("pets"), "coco", {"all": split(part)}, (), False, False) for part in (range(75), range(75, 100))
    ]
    assert [len(val.records) for _, val in train_val(sets, SplitRule(limit=8))] == [6, 2]


@pytest.mark.parametrize("seed", range(3))
def test_both_sides_get_objects_among_many_backgrounds(seed):
    assert [len({7, 8} & set(part)) for part in divide({"all": split(range(50), [7, 8])}, seed=seed)] == [1, 1]


def test_one_image_cannot_be_split():
    with pytest.raises(InputError, match="one image"):
        divide({"all": split([1])})


@pytest.mark.parametrize(("key", "value"), [("val_every", 1), ("val_fraction", 20)])
def test_a_rule_that_leaves_nothing_to_train_on_is_refused(key, value):
    with pytest.raises(InputError, match=key):
        tiny_config(data={key: value})
