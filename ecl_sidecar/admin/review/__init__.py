"""The review, which turns a claim into a signed lock."""
