"""The benchmark definition: items, readers, languages, prompts and answer extraction."""
