"""Priors: diffusers pipelines, ADM and GLIDE."""
