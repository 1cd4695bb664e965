"""From a graph to a decision for each parameter."""
