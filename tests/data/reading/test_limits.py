"""Files past the limits are refused before they can use much memory, and no file runs code."""

import struct
import subprocess
import sys
import zlib

import pytest

from tests.data.exports import (
    assert_mentions,
    coco,
    read,
    refusal,
    write,
    write_coco,
    write_masks,
    write_voc,
    write_yolo,
)
from tpu_detection.data.reading import limits

UNDER_A_CAP = """
import os, resource, sys
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["MALLOC_ARENA_MAX"] = "1"
from tpu_detection.data.dataset import read_dataset
from tpu_detection.errors import InputError
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
for path in sys.argv[1:]:
    try:
        read_dataset(path)
    except InputError as error:
        print(repr(str(error)))
"""


def png_header(side):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0), b"IDAT" + zlib.compress(bytes(99)), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def coco_with(key, **changes):
    content = coco()
    content[key][0] |= changes
    return content


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_oversized_files_are_refused_under_a_memory_cap(tmp_path):
    entities = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 12))
    aliases = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 10}]\n" for n in range(1, 12))
    zigzag = [value for n in range(200_000) for value in (n % 2 * 12_000, n % 48)]
    long_outline = coco_with("annotations", segmentation=[zigzag], area=0)
    long_outline["images"][0] |= {"width": 12_000}
    cases = [
        (write_coco, "images/a.jpg", png_header(13_100), "170 million pixels"),
        (write_masks, "masks/a.png", png_header(60_000), "170 million pixels"),
        (write_coco, "annotations.json", coco_with("images", width=10**6, height=10**6), "170 million pixels"),
        (write_coco, "annotations.json", coco_with("annotations", segmentation={"size": [10**6] * 2}), "170 million"),
        (write_coco, "annotations.json", long_outline, "outline is over"),
        (write_coco, "annotations.json", '{"images": [{"id": ' + "[" * 10**6, "levels deep"),
        (write_coco, "annotations.json", limits.JSON_BYTES, "2,048 MiB"),
        (write_yolo, "labels/a.txt", limits.TEXT_BYTES, "64 MiB"),
        (write_yolo, "data.yaml", limits.YAML_BYTES, "1 MiB"),
        (write_yolo, "data.yaml", "names: " + "[" * 200, "levels deep"),
        (write_yolo, "data.yaml", aliases + "names: *a11", "A name is missing"),
        (write_yolo, "data.yaml", aliases + "names: [a, b]\nkpt_shape: [2, 2]\nkpt_oks_sigmas: *a11", "not a usable"),
        (write_yolo, "data.yaml", "names: [a, b]\nkpt_shape: [10000000000, 3]", "1 to 1000"),
        (write_yolo, "data.yaml", "nc: 10000000000", "nc is"),
        (write_voc, "Annotations/a.xml", "<annotation>" + "<a>" * 10**6, "levels deep"),
        (write_voc, "Annotations/a.xml", f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><annotation>&e11;', "entities"),
        (write_voc, "a/" * 40 + "a.xml", "", "32 levels"),
    ]
    folders = [tmp_path / str(number) for number in range(len(cases))]
    for folder, (writer, name, content, _) in zip(folders, cases, strict=True):
        writer(folder)
        if isinstance(content, int):
            with open(folder / name, "r+b") as file:
                file.truncate(content + 1)
        else:
            write(folder / name, content)
    result = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *folders], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    for message, (*_, cause) in zip(result.stdout.splitlines(), cases, strict=True):
        assert cause in message


def test_yaml_runs_nothing(tmp_path):
    marker = tmp_path / "ran"
    code = f"download: open('{marker}', 'w')\nx: !!python/object/apply:os.mkdir ['{marker}']"
    write_yolo(tmp_path, config=f"names: [a, b]\n{code}")
    assert read(tmp_path).splits["all"].classes == ("a", "b")
    assert not marker.exists()


def test_xml_reads_no_other_file(tmp_path):
    write_voc(tmp_path)
    entity = f'<!DOCTYPE a [<!ENTITY e SYSTEM "{write(tmp_path / "other", "cat").as_uri()}">]>'
    file = tmp_path / "Annotations" / "a.xml"
    write(file, entity + file.read_text().replace("cat", "&e;"))
    assert_mentions(refusal(tmp_path), "a.xml", "entities")
