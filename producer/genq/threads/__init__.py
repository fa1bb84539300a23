"""Runs async code for callers that are not async, with real threads or with greenlets."""
