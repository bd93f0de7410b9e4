"""Helpers and loopback servers that several test directories share."""
