"""What is stored, as dataclasses. docs/format.md specifies them."""
