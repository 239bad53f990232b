"""Makes Ray Serve's HAProxy carry streams from the pods to their clients, past the routers."""
