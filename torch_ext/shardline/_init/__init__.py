"""Shards a model while it is being built."""
