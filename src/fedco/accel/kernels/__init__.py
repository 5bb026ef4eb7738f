"""Single-threaded Numba kernels on raw addresses. Activations are N×H×W×C, and arithmetic is in float32."""
