"""Serves metrics and health checks over HTTP."""
