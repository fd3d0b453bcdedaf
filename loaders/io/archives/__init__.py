"""Reads a tar, a zip or a gzip as the folder that it would unpack to. No member is written under its name."""
