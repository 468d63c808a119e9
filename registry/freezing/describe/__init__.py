"""What a function depends on, and the digests of code and values. Start at reach.py."""
