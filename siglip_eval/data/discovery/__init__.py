"""Inference of a pool config from a directory or an annotation file."""
