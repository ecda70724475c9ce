"""The passes on the processor, by numba kernels that read tensors where they lie."""
