"""The operator's set-up work: installing, reviewing, wrapping and assessing."""
