"""What is particular to torch_xla: its private names, and kernels written in its graph builder."""
