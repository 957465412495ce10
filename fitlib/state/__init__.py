"""What one call of the Fitter works on."""
