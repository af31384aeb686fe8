"""Stateful metrics and their distributed synchronization, built on `functional`."""
