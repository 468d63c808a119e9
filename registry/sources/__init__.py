"""What a result is made from, beyond its code: files, folders, variables and libraries."""
