"""Measurements of gainstage against each model's own start and against other packages."""
