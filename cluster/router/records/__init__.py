"""What a router writes down about each request."""
