"""Run folders: their settings, events and status. Needs no MLX."""
