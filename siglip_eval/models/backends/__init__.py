"""One module for each runtime that executes a tower."""
