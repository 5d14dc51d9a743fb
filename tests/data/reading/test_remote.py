import urllib.error
import uuid
from pathlib import Path

import pytest
import tenacity

from tpu_detection.data.reading.remote import local_copy
from tpu_detection.errors import InputError
from tpu_detection.storage import location as storage
from tpu_detection.storage.location import Location


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = Location.of(f"memory://{uuid.uuid4().hex}")
    for name in ("annotations/a.json", "images/猫 1.png", "images/2.png"):
        (folder / name).write(name.encode())
    return folder


def test_the_copy_follows_the_store_and_fetches_only_changes(bucket):
    copy = local_copy(bucket.text)
    untouched = (copy / "images/猫 1.png").stat().st_mtime_ns
    (bucket / "annotations/a.json").write(b"ANNOTATIONS/A.JSON")
    (bucket / "images/2.png").remove()
    assert local_copy(f"{bucket}/annotations/a.json").read_bytes() == b"ANNOTATIONS/A.JSON"
    assert [path.stat().st_mtime_ns for path in (copy / "images").iterdir()] == [untouched]


def test_faults_are_named(bucket, monkeypatch):
    with pytest.raises(InputError, match="There is no memory://"):
        local_copy(f"{bucket}/absent")
    with pytest.raises(InputError, match="lost a slash"):
        local_copy("gs:/bucket/data")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="XDG_CACHE_HOME"):
        patch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 1}))
        local_copy(bucket.text)
    (bucket / "../outside").write(b"")
    with pytest.raises(InputError, match="points out of the folder"):
        local_copy(bucket.text)


def test_a_download_that_breaks_off_is_named_and_fetched_again(bucket, monkeypatch):
    (local_copy(bucket.text) / "images/2.png").unlink()
    monkeypatch.setattr(storage.RETRIES, "wait", tenacity.wait_none())
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"images/2\.png: the download broke off"):
        patch.setattr(type(bucket.in_store()[0]), "get_file", lambda _, key, file: Path(file).write_bytes(b"ima"))
        local_copy(bucket.text)
    assert (local_copy(bucket.text) / "images/2.png").read_bytes() == b"images/2.png"


class NoCredentialsError(Exception):
    """As botocore's."""


@pytest.mark.parametrize(
    ("error", "is_denial"),
    [
        (OSError("Forbidden: b/o\nProvided scope(s) are not authorized"), True),
        (PermissionError("Access Denied"), True),
        (urllib.error.HTTPError("", 401, "Unauthorized", {}, None), True),
        (NoCredentialsError("Unable to locate credentials"), True),
        (ConnectionError("403.png: reset"), False),
    ],
)
def test_a_lack_of_rights_is_named_and_not_tried_again(bucket, monkeypatch, error, is_denial):
    def fail(*_, **__):
        calls.append(1)
        raise error

    monkeypatch.setattr(storage.RETRIES, "wait", tenacity.wait_none())
    for name in ("cat_file", "pipe_file", "info"):
        monkeypatch.setattr(type(bucket.in_store()[0]), name, fail)
    for request in (bucket.read, lambda: bucket.write(b""), lambda: local_copy(bucket.text)):
        calls = []
        with pytest.raises(InputError, match="access is denied" if is_denial else "Check the connection"):
            request()
        assert len(calls) == (1 if is_denial else 7)


def test_a_missing_client_is_named(monkeypatch):
    def missing(_):
        raise ImportError("Please install gcsfs to access Google Storage")

    monkeypatch.setattr("fsspec.core.url_to_fs", missing)
    with pytest.raises(InputError, match="pip install gcsfs"):
        Location.of("gs://bucket/run").names()


def test_gcsfs_is_told_not_to_split_downloads(bucket, monkeypatch):
    """With its default concurrency it scans the folder's listing for every file."""
    store, key = bucket.in_store()
    asked, get_file = [], store.get_file
    monkeypatch.setattr(Location, "in_store", lambda _: (store, key))
    monkeypatch.setattr(store, "get_file", lambda *paths, **options: asked.append(options) or get_file(*paths))
    local_copy("gs://bucket")
    assert asked == [{"concurrency": 1}] * 3
