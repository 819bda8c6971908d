"""What a variant costs in quality: the source model's view of its outputs, and the gate."""
