"""One guided denoising step: the guides, and the denoiser that applies them."""
