"""Turns a step's plan into its result, on the device."""
