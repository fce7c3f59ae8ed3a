"""Rules, the engine that checks them, and passes."""
