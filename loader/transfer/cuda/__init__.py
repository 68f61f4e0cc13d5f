"""The CUDA back end: files to a pinned ring, to staging on the GPU, to the parameters."""
