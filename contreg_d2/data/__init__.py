"""Reading, splitting, tiling and augmenting a folder of labelled images."""
