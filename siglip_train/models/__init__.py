"""Trainable dual encoders, and their export as model directories."""
