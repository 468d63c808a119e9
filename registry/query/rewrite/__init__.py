"""The only code that knows DuckDB's parse tree, which is private. Start at statement.py."""
