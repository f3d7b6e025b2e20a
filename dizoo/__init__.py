"""Task families, behaviour policies and configs. The zoo is a plugin like any other."""
