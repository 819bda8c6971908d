"""Speculative decoding, written once over any engine that offers a session."""
