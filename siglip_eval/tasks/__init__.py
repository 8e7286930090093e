"""Evaluation workflows, each a function of pools and embeddings."""
