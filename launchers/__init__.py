"""Every way to start work."""
