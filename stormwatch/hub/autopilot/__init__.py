"""The autopilot, which cuts the retries of a storm that nobody is handling. Only `runner` and `pause` do any I/O."""
