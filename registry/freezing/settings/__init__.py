"""What a script has set in Python and its libraries. Start at script_settings.py."""
