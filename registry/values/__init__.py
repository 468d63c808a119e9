"""Python values to and from Arrow, exactly, and their identity."""
