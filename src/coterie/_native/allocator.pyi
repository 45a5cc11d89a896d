"""NumPy allocators."""

SHARED: object

def install(allocator: object, /) -> object:
    """Make it NumPy's in this thread or task, and return the one that was."""
