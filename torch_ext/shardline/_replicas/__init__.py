"""Replicas that are jobs of their own, and that torchft connects for as long as each lives."""
