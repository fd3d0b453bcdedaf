"""One module or package for each file format. `registry` lists them."""
