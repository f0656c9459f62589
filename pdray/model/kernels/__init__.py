"""The decoder's operations, once in Triton for GPUs and once in PyTorch for CPUs."""
