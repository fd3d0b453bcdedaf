"""Measures a log of reinforcement learning or preference training: its signals, their shifts, and a collapse."""
