"""Recipes, and the engine that builds them."""
