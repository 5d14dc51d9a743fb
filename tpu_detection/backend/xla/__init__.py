"""The front end torch_xla."""
