"""Prediction uncertainty: conformal label sets, acceptance and out-of-distribution (OOD) scores."""
