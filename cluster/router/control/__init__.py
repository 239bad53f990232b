"""The commands that change a running cluster."""
