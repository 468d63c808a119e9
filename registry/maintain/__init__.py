"""Sync, clean, verify, copy and merge."""
