"""How an agent finds out what its workers spend their time on, and where they are when steps stop."""
