"""The rules that more than one command runs."""
