"""Presentation of results: JSON, terminal text, CSV, Markdown and the HTML page."""
