"""One HTML page on how the jobs ran. Start at page.py."""
