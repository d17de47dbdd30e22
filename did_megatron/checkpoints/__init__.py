"""Saving, resuming and loading."""
