"""Vectors in faiss, bound to the ids of their images and to the encoder that made them."""
