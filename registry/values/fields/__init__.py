"""The fields of pickled values, which SQL reads with dots. Start at outline.py."""
