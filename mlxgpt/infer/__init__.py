"""Generating, scoring and inspecting with a loaded model."""
