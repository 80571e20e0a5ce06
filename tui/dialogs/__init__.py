"""Questions that open over a screen."""
