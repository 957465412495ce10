"""The folder of a run: which one it gets, whose it is, and the files in it."""
