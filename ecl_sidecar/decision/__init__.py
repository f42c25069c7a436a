"""Deciding whether a call may go."""
