"""Hard negatives: captions that a model finds close to an image, and that do not describe it."""
