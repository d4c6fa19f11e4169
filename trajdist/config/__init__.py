"""The settings of a run: their schema, and loading from files and `key=value` arguments."""
