"""The client's one-off calls to Redis: submitting, cancelling and inspecting jobs."""
