"""The trainer: planning a run, its step and its loop."""
