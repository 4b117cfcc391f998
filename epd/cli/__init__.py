"""The `epd` command: one file a subcommand. Each imports late, so that --help is quick."""
