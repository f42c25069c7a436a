"""The path of one governed call. `call.py` holds the sequence."""
