"""Cache layouts, who holds which key, and the hit rule. Pure."""
