"""Replays traces through the router's decisions and a model of the engines, on a virtual clock."""
