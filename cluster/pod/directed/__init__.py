"""How a running pod follows the operator's commands."""
