"""Text: a language model answers prompts."""
