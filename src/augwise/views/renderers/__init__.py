"""Two ways from a plan to pixels: Numba kernels for the CPU, and torch calls for any device."""
