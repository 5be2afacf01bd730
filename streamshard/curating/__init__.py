"""Adding fields to a stored dataset, without rewriting it."""
