"""What a config needs to know about each family of detectors. Nothing here imports torch."""
