"""The view of `fix`, which is that of `export`."""

from tfdebug.cli.views.export import page

__all__ = ["page"]
