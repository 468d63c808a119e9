"""The files of a registry, and the state of each job as those files tell it."""
