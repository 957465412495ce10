"""Find the ranks that a launcher has started, or start them."""
