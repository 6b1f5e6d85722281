"""What runs compiled programs: the caches, the loader, memory and threads."""
