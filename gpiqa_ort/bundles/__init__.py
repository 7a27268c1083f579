"""Bundle archives and the wheels that they contain."""
