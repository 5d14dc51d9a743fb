"""The `onnx` format: a file for images of any size with its runner, and a file for each fixed canvas."""
