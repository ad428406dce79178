"""One module per job, each with a `run(options, session)` entry point."""
