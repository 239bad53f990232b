"""Starts a cluster: Ray, Redis and the Serve application."""
