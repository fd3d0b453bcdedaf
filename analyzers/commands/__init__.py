"""One folder for each command, each with `options`, `analyze`, `report` and `rules`."""
