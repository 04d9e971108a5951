"""`stormwatch check`: runs a command against a provider that always fails, and counts its attempts."""
