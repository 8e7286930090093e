"""Contrastive losses: `api` is the entry point, `step` the dispatch, `oracle` the reference."""
