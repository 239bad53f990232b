"""The two paths of a stream: through the router (relay.py), or handed off to HAProxy after its start (handoff.py)."""
