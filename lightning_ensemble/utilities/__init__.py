"""Utilities that every layer uses: errors, distributed communication, RNG state and module state."""
