"""The built-in runners. Each file lists its own in `RUNNERS`."""
