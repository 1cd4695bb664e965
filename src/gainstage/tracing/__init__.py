"""One run of a model, as a graph."""
