"""Checkpoints: the state that only Python knows, around the C++ engine's save and restore."""
