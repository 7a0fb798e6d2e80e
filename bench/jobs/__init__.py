"""The benchmark of whole jobs."""
