"""The only code that keeps privileges at run time."""
