"""Errors, units, settings and the Backend interface."""
