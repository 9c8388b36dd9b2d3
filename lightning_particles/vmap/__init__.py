"""Run the user's code once for all the rows of a stack."""
