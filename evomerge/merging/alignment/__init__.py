"""Giving a recipe's models the same tokens, heads, depths and widths."""
