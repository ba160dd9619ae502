"""`prepare`, and the ZeRO stages on torch's engines."""
