"""A training run: phases, steps, checkpoints and resuming."""
