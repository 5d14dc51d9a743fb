"""The names that tables and Hugging Face data sets give their splits."""

import re

from tpu_detection.data.reading.discovery import SPLIT_WORDS

_SPLITS = {
    **SPLIT_WORDS,
    "trainval": "train",
    **dict.fromkeys(["dev", "development", "eval", "evaluation", "validate"], "val"),
    **dict.fromkeys(["holdout", "heldout"], "test"),
}


def named_split(name: str) -> str | None:
    """Return the split that a word such as `dev` or `val2017` means."""
    return _SPLITS.get(re.sub(r"[\W\d_]|set$", "", name.casefold()))
