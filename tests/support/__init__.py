"""What several test files use: models, pictures, the oracle and running servers."""
