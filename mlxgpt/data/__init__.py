"""Users' files, read as examples and cut into batches."""
