"""Errors, configs, files, caches, parallelism and Hub access. Imports no other layer."""
