"""Recipes, optimizers and schedules."""
