"""Finds out why a group of ranks cannot go on. `service.HealthService` is the entry point.

All here is typed data. comm/health/failure.h puts it into words.
"""
