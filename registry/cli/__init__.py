"""The batchreg command."""
