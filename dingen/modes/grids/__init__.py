"""What `-m benchmark` is made of: a grid's cells, the workers that run them, and sweeps."""
