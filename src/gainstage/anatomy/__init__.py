"""What each part of a graph is for."""
