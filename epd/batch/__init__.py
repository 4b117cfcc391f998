"""Answer a folder or a file of requests, and keep the answers in a file that can be resumed."""
