"""What a program is called with: the user's samples, and the rest of the declared domain."""
