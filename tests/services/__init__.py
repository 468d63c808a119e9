"""Real servers on loopback, for the tests that run with --clusters."""
