"""Reads the metrics in what a job printed, without knowing its trainer. Nothing in the text is evaluated.

`fields.py` names the numbers of one line, `search.py` gathers the lines of each kind, and `join.py` picks the kinds
that are the log and puts them on the steps that `counters.py` finds. `patterns.py` does it all by `--pattern` instead.
"""
