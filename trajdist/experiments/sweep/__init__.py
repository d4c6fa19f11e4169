"""Grid search over config keys, with selection on the validation split."""
