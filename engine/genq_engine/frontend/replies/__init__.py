"""Sorts a reply into reasoning, answer and tool calls."""
