"""Preparing calls: checking their arguments, and working out the recipes that the core runs.

Each function here returns a `Request`. None communicates, and none runs again for arguments that
the native method has seen before.
"""
