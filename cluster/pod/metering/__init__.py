"""What each request used: for the tenants' usage, for the router's log, and for the client."""
