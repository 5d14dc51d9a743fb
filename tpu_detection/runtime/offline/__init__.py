"""Compile a traced step with the real TPU compiler, on a machine without a TPU, and read its estimates."""
