"""Reads what runs have written, and makes the report's page and a sweep's table of it."""
