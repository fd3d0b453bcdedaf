"""Reads the metrics in what a job printed, without knowing its trainer. Nothing in the text is evaluated.

`fields.py` names the numbers of one line, and `search.py` gathers the lines of each kind. `kinds.py` picks the training
lines, `training_lines.py` puts them on the steps that `counters.py` finds, and `join.py` adds the others.
`patterns.py` does it all by `--pattern` instead.
"""
