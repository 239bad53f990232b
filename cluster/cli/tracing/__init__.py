"""Turns logs of requests into a trace, with the router's own rendering."""
