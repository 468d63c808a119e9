"""Seeing which files, folders and variables each call uses. Start at watcher.py."""
