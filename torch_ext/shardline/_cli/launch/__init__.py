"""What `shardline run` adds to torchrun's agent, so that a job outlives a host."""
