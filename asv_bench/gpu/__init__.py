"""`make gpu`: the tests, the campaign and the benchmarks on a GPU, in one report."""
