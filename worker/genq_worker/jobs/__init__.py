"""The jobs that a worker holds, and the events that it writes for them."""
