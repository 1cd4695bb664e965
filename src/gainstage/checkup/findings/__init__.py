"""One module for each kind of finding. Each has `find(evidence)`, which returns a `Suspicion` or None."""
