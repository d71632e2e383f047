"""The adapter for Lightning's Trainer, over `shardline.shard`."""
