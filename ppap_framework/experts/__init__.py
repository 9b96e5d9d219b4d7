"""Trained experts: the collection that selects one by noise level, and its saved format."""
