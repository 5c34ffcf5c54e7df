"""What a model takes and holds, and artifacts that run without this package."""
