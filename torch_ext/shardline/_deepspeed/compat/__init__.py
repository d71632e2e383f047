"""Thin adapters for the rest of DeepSpeed's names, and the module paths that scripts import."""
