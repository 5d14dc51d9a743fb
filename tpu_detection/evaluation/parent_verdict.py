"""Say in words how a retrained run compares with its parent."""

from collections.abc import Mapping
from typing import Any

from tpu_detection.wording import counted


def parent_verdict(parent: Mapping[str, Any]) -> str:
    """Describe the `parent` entry of metrics.json."""
    if cause := parent.get("not_compared"):
        return f"The run is not compared with its parent, {parent['name']}. {cause}"
    key = parent["metric"]
    own, theirs = parent["own_scores"][key], parent["scores"][key]
    left_out = len(parent["classes_left_out"])
    without = f", without {counted(left_out, 'class', 'classes')} that the parent lacks" if left_out else ""
    head = "This run is worse than its parent" if parent["is_worse"] else "This run against its parent"
    return (
        f"{head}, {parent['name']}: {key.removesuffix('_ap')} AP {own:.1f} against {theirs:.1f}, on "
        f"{counted(parent['images'], 'image')} that neither was trained on{without}."
    )
