"""Grammars for tool calls, in the form that each model writes them."""
