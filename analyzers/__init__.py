"""Measuring and judging. Nothing here prints."""
