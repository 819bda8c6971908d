"""The answer over all models and machines, as a pure function of the results document."""
