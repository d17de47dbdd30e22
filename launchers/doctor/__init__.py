"""`did doctor`: this machine's `environment`, the `distributed` check, and the `acceptance` test."""
