"""The checks that `verify-claim` runs. Each yields the faults that it finds."""
