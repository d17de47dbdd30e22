"""`did compare`: runs side by side."""
