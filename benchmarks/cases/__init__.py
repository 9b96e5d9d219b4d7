"""Each module defines CASES, which maps case names to functions of a `BenchmarkRunner`."""
