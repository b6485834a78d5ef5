"""Real ranks and toy models, for `verify`, the tests and the benchmarks."""
