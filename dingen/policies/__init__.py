"""The base classes of algorithms, and a folder for each family of them."""
