"""Graph transforms that store the weights at a lower precision. `recipes` selects one."""
