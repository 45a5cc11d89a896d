"""Tables of which only a few rows are given."""
