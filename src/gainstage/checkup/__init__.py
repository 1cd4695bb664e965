"""From a graph and measurements to findings."""
