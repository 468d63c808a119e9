"""Telling which workers are lost, and replacing them. Start at watching.py."""
