"""Parts that the screens are built from."""
