"""Where the loop's batches come from: a dataset, or live environments."""
