"""Training on a sharded model, in the terms of no framework."""
