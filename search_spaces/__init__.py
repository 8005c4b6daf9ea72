"""Search space plug-ins: a point becomes a recipe."""
