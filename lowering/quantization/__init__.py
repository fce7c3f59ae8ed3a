"""From a float draft to a q/dq graph."""
