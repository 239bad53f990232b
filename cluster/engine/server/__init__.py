"""In a pod: starts the engine and its API app, and applies the router's hints."""
