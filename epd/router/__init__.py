"""One request's way: plan it, choose its workers, stream its answer, and resume it."""
