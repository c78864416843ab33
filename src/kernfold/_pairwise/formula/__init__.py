"""The formula language that users write."""
