"""The episode store, its file formats, datasets and batch samplers."""
