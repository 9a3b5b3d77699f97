"""Readers of other projects' weight files. None runs code from a file."""
