"""What is static in a call."""
