"""The towers as torch modules, which training, scoring and export share."""
