"""Choosing, renaming and mirroring the classes of a data set."""
