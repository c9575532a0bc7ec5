"""`draftline bench`: drives servers with a load, and reports what their clients saw."""
