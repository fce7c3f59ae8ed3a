"""From the chosen candidates to a report."""
