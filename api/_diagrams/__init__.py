"""Draws reports as SVG and DOT text, for `--draw` and `GradientFlowVisualizer`."""
