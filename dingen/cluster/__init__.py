"""Several processes on one run: finding each other, working together, and noticing when one is lost."""
