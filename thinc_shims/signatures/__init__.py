"""What a model takes, holds and gives, and how that is found out."""
