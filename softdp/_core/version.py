"""This is the one home of the version number, which the build reads too."""

__version__ = "0.2.0"
