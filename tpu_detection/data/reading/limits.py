"""Sizes past which a file is refused, before it can exhaust the memory. docs/data.md lists them."""

MIB = 1 << 20

PIXELS = 170_000_000
VALUES = 4 * PIXELS
"""The limit on an image's pixels times its bands."""
JSON_BYTES = 2048 * MIB
TEXT_BYTES = 64 * MIB
"""The limit on an XML file, a YOLO label file or a list of images."""
YAML_BYTES = 1 * MIB
NESTING = 100
"""The limit on the depth of XML or YAML. JSON stops at Python's recursion limit."""
FOLDER_DEPTH = 32
FILES = 10_000_000
OUTLINE = 2_000_000
"""The limit on the length of a polygon's outline, in pixels."""
KEYPOINTS = 1000
CLASSES = 100_000
