"""Turning a function and its arguments into jobs."""
