"""The conformance cases of the model ops."""
