"""Rendering of results as text, figures, HTML reports and logger entries. This package never runs a model."""
