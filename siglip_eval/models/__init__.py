"""Encoders: batching, backends and cached embedding."""
