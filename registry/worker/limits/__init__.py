"""Holding all the workers of a submit to its limits. Start at limiter.py."""
