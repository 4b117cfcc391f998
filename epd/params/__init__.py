"""The plain data that describes a request and travels between stages."""
