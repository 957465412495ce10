"""What belongs to the process: its console, its random generators and its signals."""
