"""Ways to score a policy."""
