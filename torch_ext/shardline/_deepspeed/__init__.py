"""DeepSpeed's interface, as an adapter over a session."""
