"""Atomic files, the versioned file format, its schemas and its migrations."""
