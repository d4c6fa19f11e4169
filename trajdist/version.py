"""The package's version. The build reads it from here, so it needs no installed metadata."""

__version__ = "0.4.0"
