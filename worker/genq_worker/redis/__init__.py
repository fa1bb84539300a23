"""The worker's calls to Redis: claims, reports and heartbeats."""
