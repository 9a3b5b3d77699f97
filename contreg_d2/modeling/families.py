"""Each import registers a family of detectors."""
