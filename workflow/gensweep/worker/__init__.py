"""The engine's process. It imports only core/, engines/, numpy and the engine's libraries."""
