"""Cedar rules: parsing, validation at review, and evaluation."""
