"""Kernels written in XLA's graph builder."""
