"""Read, compare and draw what runs have left in their folders."""
