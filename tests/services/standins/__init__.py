"""Stand-ins for the schedulers' programs. They really run job scripts, and can be told to misbehave."""
