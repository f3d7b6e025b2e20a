"""Task families, and stepping their environments in batches."""
