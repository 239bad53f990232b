"""The warmpod command."""
