"""Networks. They know no optimiser, environment or file."""
