"""The CPU engine that runs a rewritten graph with custom ops on unpadded token batches."""
