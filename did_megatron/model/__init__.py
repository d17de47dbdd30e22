"""The transformer backbone and its heads, in plain torch. It knows no objective and no training library."""
