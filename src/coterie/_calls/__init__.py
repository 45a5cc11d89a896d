"""The calls that the binding can't make by itself: those on Python's lists and large integers.

Each function here converts such arguments, and prepares the call through the binding all the same.
"""
