"""What every family shares. It knows none of them."""
