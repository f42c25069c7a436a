"""`verify-claim`: checking a claim, and the host that it is deployed on, against the profile."""
