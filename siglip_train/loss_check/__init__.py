"""`siglip-train check`: test any sigmoid loss against the oracle, and name its mistake."""
