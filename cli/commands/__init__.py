"""One module a command. Each turns flags into a call, and returns the exit code."""
