"""Recipes as TOML files, and the default prompts."""
