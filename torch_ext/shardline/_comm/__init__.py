"""Connects the ranks, for engines and for the torch.distributed backend."""
