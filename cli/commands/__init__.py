"""What each command does at the terminal. `analysis` serves all that only print a report."""
