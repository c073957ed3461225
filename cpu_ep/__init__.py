"""The CPU provider: Numba kernels on explicit vectors, run by one compiled loop."""
