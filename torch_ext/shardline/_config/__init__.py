"""Reads and checks a config in DeepSpeed's format."""
