"""llama.cpp, through llama-cpp-python's bindings."""
