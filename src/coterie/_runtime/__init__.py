"""A group's life apart from its calls: who is in it, and how it starts, fails and ends."""
