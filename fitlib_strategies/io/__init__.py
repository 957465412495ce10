"""Write and read checkpoints, on any file system."""
