"""What people see: status, progress and `info`."""
