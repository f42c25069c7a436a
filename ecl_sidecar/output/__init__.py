"""The output stage: masking, redaction, size caps and the output modes."""
