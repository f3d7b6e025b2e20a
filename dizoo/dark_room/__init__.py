"""A grid with a hidden goal, which tests exploration."""
