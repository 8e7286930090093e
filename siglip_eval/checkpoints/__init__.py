"""A model's files, architecture, preprocessing and identity, without running it."""
