"""Handing jobs to workers, and watching them."""
