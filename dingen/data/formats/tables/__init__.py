"""The formats with a row for each step."""
