"""Pixels in, verdict out. Needs NumPy and an image library, and no torch."""
