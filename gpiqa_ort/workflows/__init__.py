"""One module for each command, and the lm-eval model."""
