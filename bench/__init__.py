"""Benchmarks of gpiqa and its baselines. `python -m bench --help` lists the suites."""
