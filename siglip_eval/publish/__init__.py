"""Releasing a package on the Hub, only after a cold load of that very commit has passed."""
