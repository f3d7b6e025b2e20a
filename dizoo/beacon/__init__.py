"""A robot beside a beacon, from states or from a picture that is small enough for a CPU."""
