"""Checks that model code gives the same results on a TPU. They need the extra `compile`, and no chip."""
