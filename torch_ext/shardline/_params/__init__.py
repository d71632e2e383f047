"""A model's parameters, while their values are in the engine."""
