"""Decompresses every array of an npz or HDF5 file with the format's own library, and does nothing with it."""

import sys

if __name__ == "__main__":
    if sys.argv[1].endswith(".npz"):
        from numpy import load as opened
    else:
        from h5py import File as opened
    with opened(sys.argv[1]) as file:
        for name in file:
            file[name][...]
