"""What runs inside the operator's Jobs, in the serving image."""
