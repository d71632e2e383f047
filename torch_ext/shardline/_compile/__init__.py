"""The passes of `engine.compile()`. Importing them loads Inductor, so that waits for the call."""
