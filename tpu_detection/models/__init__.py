"""The detectors: one static graph from padded images to losses or padded detections."""
