"""Thin Ray Serve deployments."""
