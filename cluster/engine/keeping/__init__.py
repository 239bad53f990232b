"""Which blocks on the device go and which stay, when an operator says so."""
