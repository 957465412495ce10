"""What a FitModule and a FitDataModule are made of."""
