"""Matches and load in, a decision out. Pure."""
