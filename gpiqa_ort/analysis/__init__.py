"""Pure functions from run records to typed results: accuracy, paired comparison, verdict."""
