"""Pyramids, heads and losses that several detectors share."""
