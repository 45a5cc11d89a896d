"""Carrying on when ranks are lost, and taking new ones in."""
