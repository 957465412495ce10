"""All that exists only for Lightning's code, names and files."""
