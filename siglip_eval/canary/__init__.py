"""Reference outputs for fixed inputs, and the checks that a model reproduces them."""
