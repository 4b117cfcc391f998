"""Workers as Ray actors: the runtime, placement, process groups and their lifetime."""
