"""Unicode is read, and any other text only in the encoding that is named."""

import base64
import json

import pytest

from tests.data.exports import WRITERS, assert_mentions, labels_of, read, refusal, write
from tests.tiny_runs import tiny_config, tiny_shapes
from tpu_detection import InputError, ReadOptions, evaluate, load, train
from tpu_detection.data.pixels.images import load_image
from tpu_detection.data.reading import parsing

NAMES = {"cp1252": "chèvre", "cp1251": "кошка", "gbk": "汽车", "cp932": "表ねこ"}


def recode(folder, encoding):
    for file in folder.rglob("*"):
        if file.suffix == ".json":
            file.write_bytes(json.dumps(json.loads(file.read_bytes()), ensure_ascii=False).encode(encoding))
        elif file.suffix in (".txt", ".yaml", ".xml", ".csv"):
            file.write_bytes(file.read_text("utf-8").encode(encoding))


@pytest.mark.parametrize("encoding", NAMES)
@pytest.mark.parametrize("name", ["coco", "voc", "labelme"])
def test_a_code_page_is_refused_until_it_is_named(tmp_path, name, encoding):
    WRITERS[name](tmp_path, {"a.jpg": [(NAMES[encoding], (4, 6, 24, 36))]})
    recode(tmp_path, encoding)
    assert_mentions(refusal(tmp_path), ".xml" if name == "voc" else ".json", "not Unicode", "--encoding")
    assert labels_of(read(tmp_path, encoding=encoding))["a.jpg"][0][0] == NAMES[encoding]


@pytest.mark.parametrize(
    ("text", "written", "named"),
    [
        ("猫", "gbk", "gbk"),
        ("ねこ", "iso2022_jp", "iso2022_jp"),
        ("汽车", "utf-8", "gbk"),
        ("кошка", "utf-8", "cp1251"),
        ("é", "utf-8-sig", "gbk"),
        ("кошка", "utf-16", "cp1251"),
        ("cats", "utf-8", "utf-16"),
        ("0 1", "utf-16-le", None),
        ("<?xml version='1.0' encoding='GBK'?><a>猫</a>", "gbk", "cp1252"),
        ("<?xml version='1.0' encoding='UTF-16'?><a>猫</a>", "utf-8", None),
    ],
)
def test_each_file_of_a_mixed_set_is_read_as_it_was_written(tmp_path, text, written, named):
    write(tmp_path / "file", text.encode(written))
    with parsing.decoding_as(named):
        assert parsing.read_text(tmp_path / "file", 999) == text


def test_an_encoding_that_is_unknown_or_does_not_fit_is_refused(tmp_path):
    WRITERS["yolo"](tmp_path, config="")
    write(tmp_path / "classes.txt", "車\n人\n".encode("shift_jis"))
    assert_mentions(refusal(tmp_path, encoding="cp1252"), "classes.txt", "neither Unicode nor cp1252")
    for name in ("ansi", "hex"):
        assert_mentions(refusal(tmp_path, encoding=name), f"--encoding {name} is unknown", "cp1252")


def test_an_image_inside_labels_needs_no_encoding(shapes, tmp_path):
    image = next(shapes.glob("*.png"))
    document = {"label": "表", "imageData": base64.b64encode(image.read_bytes()).decode()}
    write(tmp_path / "a.json", json.dumps(document, ensure_ascii=False).replace("/", r"\/").encode("cp932"))
    assert load_image(tmp_path / "a.json").tobytes() == load_image(image).tobytes()


@pytest.fixture
def western(tmp_path):
    return tiny_shapes(tmp_path / "data", edit=lambda document: document["categories"][0].update(name="chèvre"))


def test_evaluate_takes_the_encoding_from_the_run(western, tmp_path):
    recode(western, "cp1252")
    arguments = {"config": tiny_config("fasterrcnn"), "max_steps": 1, "device": "cpu"}
    with pytest.raises(InputError, match="--encoding"):
        train(western, tmp_path / "run", **arguments)
    metrics = train(western, tmp_path / "run", options=ReadOptions(encoding="cp1252"), **arguments)
    assert evaluate(tmp_path / "run", western, device="cpu")["box_ap"] == metrics["box_ap"]
    assert "chèvre" in load(tmp_path / "run").class_names


@pytest.mark.parametrize("encoding", [None, "cp1252"])
def test_a_run_that_began_on_windows_1252_without_naming_it_resumes(western, tmp_path, encoding):
    arguments = {"config": tiny_config("fasterrcnn"), "device": "cpu"}
    train(western, tmp_path / "run", max_hours=1e-9, **arguments)
    recode(western, "cp1252")
    options = ReadOptions(encoding=encoding)
    assert train(western, tmp_path / "run", options=options, **arguments)["resumed_from_step"] == 1
