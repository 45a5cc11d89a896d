"""Arguments that the core does not read itself: other libraries' arrays, lists and objects."""
