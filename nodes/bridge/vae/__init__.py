"""The VAE and the upscale model on the workers."""
