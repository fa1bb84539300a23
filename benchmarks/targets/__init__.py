"""The things that can be timed, one to a module."""
