"""Image preprocessing and tokenization, as a checkpoint prescribes them."""
