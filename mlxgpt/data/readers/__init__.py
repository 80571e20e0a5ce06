"""One reader for each file format. They yield rows or text; `examples.py` does the rest."""
