"""Registry and Jobs, which only delegate."""
