"""Silences, which hold back pages for a time, and acknowledgements, which say who has an incident."""
