"""Reshaping, joining, splitting and gathering."""
