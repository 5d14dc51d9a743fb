"""The loops and fused kernels that PyTorch's own ops cannot express, each written once against `Graph`."""
