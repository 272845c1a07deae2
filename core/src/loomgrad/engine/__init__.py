"""Storage, caches, and running schedules on devices."""
