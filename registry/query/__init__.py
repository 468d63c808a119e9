"""The SQL tables, and the ways in which results leave a registry."""
