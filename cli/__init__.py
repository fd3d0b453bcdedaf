"""The command line: thin commands, a view for each kind of report, and a reporter for each format."""
