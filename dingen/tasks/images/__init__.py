"""Images: a generator draws for classes or captions."""
