"""Verifying, exporting and reporting the evidence."""
