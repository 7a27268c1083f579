"""The batched engine: large batches on any execution provider, with stock operators only."""
