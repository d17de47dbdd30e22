"""The loop, batch planning and tracking."""
