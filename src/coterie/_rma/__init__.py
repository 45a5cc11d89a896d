"""Transfers with no matching call at the other end: values by name, and windows."""
