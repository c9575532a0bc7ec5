"""The Selector service: which slots to verify, and how deep to draft next."""
