"""Runs a torch optimizer's update on the shards."""
