"""From a claim to a signed lock."""
