"""One worker process: its start-up, its memory budget and its loop."""
