"""A model directory: its files, config, tokenizer, chat template and sessions."""
