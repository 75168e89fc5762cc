"""Programs in files. `vocabulary.py` has all the names that the format pins."""
