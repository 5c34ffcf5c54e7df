"""What runs a PyLayer: the shared steps, and one module for each framework."""
