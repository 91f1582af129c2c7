"""From a user's config to a plan: which devices, how they split each call, and where the weights go."""
