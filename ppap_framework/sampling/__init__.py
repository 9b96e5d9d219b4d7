"""Generating images: timestep spacing, the solver loop, batching and best-of-n selection."""
