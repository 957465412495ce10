"""How a Fitter checks and builds its parts, and what it shows of them."""
