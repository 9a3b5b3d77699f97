"""Reading, measuring, resizing and drawing images."""
