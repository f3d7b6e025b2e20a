"""From a dataset's name to its files."""
