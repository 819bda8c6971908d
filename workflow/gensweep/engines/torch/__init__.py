"""transformers on PyTorch."""
