"""What routers, pods and engines say to each other."""
