"""The version of the whole project. VERSION at the root of a checkout links to the same file."""

from importlib import resources

__version__ = (resources.files("quantd") / "VERSION").read_text().strip()
