"""The public functions: signatures, docstrings and validation."""
