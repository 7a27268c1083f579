"""The rewrite for the batched engine. It emits stock operators only."""
