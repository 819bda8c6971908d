"""The generated parts of the manual, and the config's JSON Schema, from the code's declarations."""
