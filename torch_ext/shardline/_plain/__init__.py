"""The adapter for an ordinary PyTorch loop."""
