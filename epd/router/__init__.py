"""Choose a request's workers, stream its answer, and resume it if a worker fails."""
