"""From the options of `submit` to a committed submission. Start at submitting.py."""
