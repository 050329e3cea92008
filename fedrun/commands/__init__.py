"""The work behind the commands of `fedrun.cli`, with one file for each command."""
