"""Results, failures, warnings and logs, read without SQL."""
