"""Finds the ranks of a job and their devices, and connects them."""
