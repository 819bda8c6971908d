"""One module per `gensweep` command. Each imports what it needs only when it runs."""
