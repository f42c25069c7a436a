"""What the operator declared and reviewed."""
