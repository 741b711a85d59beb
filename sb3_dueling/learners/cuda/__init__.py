"""The step as a CUDA graph. It is imported only for a GPU."""
