"""What strategies with several processes share: starting ranks, joining them, and faults."""
