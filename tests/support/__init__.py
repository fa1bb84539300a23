"""Models, engines and workers for tests to use."""
