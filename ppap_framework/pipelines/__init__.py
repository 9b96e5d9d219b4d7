"""The adapter for diffusers pipelines: hooks, token layout and VAE scaling."""
