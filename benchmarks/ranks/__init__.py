"""Code that runs inside the ranks, where only NumPy and the library under test are installed."""
