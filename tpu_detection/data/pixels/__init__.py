"""Decoding image files of any depth and any number of bands."""
