"""Lets Shardline stand in for DeepSpeed: `finder.install()` here, `environment` for a command."""
