"""Many runs: the grid, its runner, its statistics and its report."""
