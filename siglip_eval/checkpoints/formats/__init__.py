"""Checkpoint and package formats."""
