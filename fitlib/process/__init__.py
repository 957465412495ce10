"""What every part needs: the console, checks of arguments, random generators and signals."""
