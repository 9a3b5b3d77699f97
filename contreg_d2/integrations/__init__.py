"""The regulariser inside other projects' trainers."""
