"""The files that the `predict` command writes besides its pictures."""
