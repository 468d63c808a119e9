"""The ways of calling the user's function. Start at caller.py."""
