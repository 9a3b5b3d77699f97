"""A data set as a whole: its checks, its splits, and the settings that suit it."""
