"""Helpers for the running process: signals, time limits, threads and progress bars."""
