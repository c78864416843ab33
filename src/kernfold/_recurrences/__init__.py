"""Linear attention, the delta rule, RWKV and state space models."""
