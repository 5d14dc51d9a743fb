"""Sizes past which a file is refused, before it can exhaust the memory. docs/data.md lists them."""

MIB = 1 << 20

PIXELS = 170_000_000
VALUES = 4 * PIXELS
"""Pixels times bands."""
JSON_BYTES = 2048 * MIB
TEXT_BYTES = 64 * MIB
"""An XML file, a YOLO label file or a list of images."""
YAML_BYTES = 1 * MIB
NESTING = 100
"""Levels of XML or YAML. JSON stops at Python's recursion limit."""
FOLDER_DEPTH = 32
FILES = 10_000_000
OUTLINE = 2_000_000
"""Pixels along one polygon."""
KEYPOINTS = 1000
CLASSES = 100_000
