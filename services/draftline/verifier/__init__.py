"""The Verifier service and its engines."""
