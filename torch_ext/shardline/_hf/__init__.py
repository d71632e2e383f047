"""The parts of `shardline.hf`."""
