"""What is behind `shardline.aio`."""
