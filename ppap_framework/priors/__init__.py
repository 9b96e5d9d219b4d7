"""Plain networks as priors, scheduler parameterizations, and access to a denoiser's activations."""
