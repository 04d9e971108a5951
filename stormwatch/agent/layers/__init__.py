"""Reads the retry layers around a request from the call stack, as they are configured, with no need for a failure."""
