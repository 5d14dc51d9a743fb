"""Small videos for the tests."""

from fractions import Fraction

import pytest


def write_film(path, pictures, codec="libx264", *, rate=25, first=0, format=None, pixel_shape=None, **options):
    av = pytest.importorskip("av")
    with av.open(str(path), "w", format=format, options=options) as container:
        stream = container.add_stream(codec, rate)
        stream.height, stream.width = pictures[0].shape[:2]
        if pixel_shape:
            stream.codec_context.sample_aspect_ratio = pixel_shape
        for number, pixels in enumerate(pictures, first):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = number, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
