"""The prefix index in Redis: its schema, a pod's publisher and a router's mirror."""
