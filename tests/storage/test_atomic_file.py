import pytest

from tpu_detection.storage.atomic_file import atomic_write, replacing
from tpu_detection.storage.location import Location


def test_a_folder_appears_only_if_its_block_succeeds(tmp_path):
    (tmp_path / "draft/left-by-a-kill").mkdir(parents=True)
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "out", tmp_path / "draft") as draft:
        (draft / "half").mkdir(parents=True)
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    with atomic_write(tmp_path / "out", tmp_path / "draft") as draft:
        (draft / "whole").mkdir(parents=True)
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "out", tmp_path / "out/whole"]


def test_files_get_the_usual_permissions_and_a_link_is_written_through(tmp_path):
    (tmp_path / "plain").write_text("old")
    (tmp_path / "link").symlink_to("plain")
    Location.of(tmp_path / "synced").write(b"new")
    for name in ("link", "text"):
        with replacing(tmp_path / name) as file:
            file.write("new")
    assert (tmp_path / "link").is_symlink()
    assert {(each.stat().st_mode, each.read_text()) for each in tmp_path.iterdir()} == {
        ((tmp_path / "plain").stat().st_mode, "new")
    }
