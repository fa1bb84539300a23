"""The worker's process and threads: loading the engine, stepping it, and noticing when it hangs."""
