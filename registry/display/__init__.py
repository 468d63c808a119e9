"""What people see: progress and the report."""
