"""Controlled comparisons: many runs of the trainer that differ only in what they declare."""
