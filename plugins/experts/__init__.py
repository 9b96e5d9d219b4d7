"""The built-in kinds of expert."""
