"""Control: families of simulated environments, and the evaluators that play in them."""
