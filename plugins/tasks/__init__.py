"""The built-in guidance tasks."""
