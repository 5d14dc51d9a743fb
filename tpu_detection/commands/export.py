"""`tpu-detection export`: write a checkpoint for another runtime, and keep it only if it works there."""

from typing import Any

from tpu_detection.inference.export import export
from tpu_detection.wording import counted


def run(*, checkpoint: str, **arguments: Any) -> int:
    written = export(checkpoint, **arguments)
    checked = written["verification"]
    subject = "Before quantizing, it" if "matched_in_int8" in checked else "It"
    result = f"gives {checked['matched']} of the checkpoint's {checked['detections']} detections"
    print(f"Wrote {written['folder']}. {subject} {result} on {counted(checked['images'], 'image')}.")
    for note in written["notes"]:
        print(note)
    return 0
