"""The file operations that a registry needs, on each kind of storage."""
