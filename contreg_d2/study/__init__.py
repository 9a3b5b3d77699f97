"""Studies: from one file to many paired runs and their report."""
