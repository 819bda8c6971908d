"""The sweep's YAML file: its schema, and reading it with errors that say what to fix."""
