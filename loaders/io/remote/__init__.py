"""Files behind a URL. Nothing here is imported for a local path."""
