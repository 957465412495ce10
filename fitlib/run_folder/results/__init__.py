"""Read, compare and draw what runs have left in their folders. docs/results.md is the guide."""
