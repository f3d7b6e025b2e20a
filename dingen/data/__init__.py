"""The episode store, its file formats and its batch samplers."""
