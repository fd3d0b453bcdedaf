"""Reads pickles as data. Nothing that a pickle names is ever imported or called."""
