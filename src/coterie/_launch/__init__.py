"""Starting and supervising processes: `job` does it, `script` and `spawn` are built on it."""
