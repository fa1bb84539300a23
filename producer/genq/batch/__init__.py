"""Runs a file of requests. The output file is the record of what is done, so any run can finish another's work."""
