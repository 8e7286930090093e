"""Pools, their readers and their validation. This package does not depend on models or scores."""
