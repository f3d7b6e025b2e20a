"""Image encoders, and the path that joins their features to the rest of an observation."""
