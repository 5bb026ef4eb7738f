"""The fast path on a GPU. Importing its kernels needs Triton."""
