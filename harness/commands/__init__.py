"""What each subcommand does, without a terminal: `harness.cli` parses the arguments and prints the results."""
