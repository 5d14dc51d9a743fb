"""The front end TorchTPU."""
