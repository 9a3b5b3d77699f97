"""The process on the line's PC: images in by HTTP or from a folder, recorded verdicts out.

Only `web` and `watching` need the packages of the `station` extra.
"""
