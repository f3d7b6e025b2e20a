"""Images with their classes or captions."""
