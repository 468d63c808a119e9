"""`reg.executor()` and `reg.parallel()`. Start at executor.py."""
