"""The plain data that crosses a process: parameters, handles, commands and events."""
