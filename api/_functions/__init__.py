"""The commands as functions. Each returns the report that the command prints, and its keywords are the flags."""
