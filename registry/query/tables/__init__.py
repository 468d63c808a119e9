"""The SQL tables, made of the physical columns. Start at views.py."""
