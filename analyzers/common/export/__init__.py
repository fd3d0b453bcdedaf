"""What `export` and `fix` share: the draft of a folder, its layout in files, and writing them."""
