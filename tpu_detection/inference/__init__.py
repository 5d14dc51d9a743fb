"""Run a model, a checkpoint or an export on images, and score it."""
