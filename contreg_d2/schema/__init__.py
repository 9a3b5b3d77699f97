"""Config keys and their checks, below everything that reads a config."""
