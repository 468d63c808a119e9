"""What runs on a node: a supervisor, a keeper and the child that makes the calls."""
