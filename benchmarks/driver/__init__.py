"""Starts contenders, times them in interleaved rounds and reports. It knows of no suite."""
