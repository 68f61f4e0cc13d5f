"""The way to a GPU: a pinned ring, two streams, and Triton kernels."""
