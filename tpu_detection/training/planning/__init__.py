"""From the arguments of `train` to a plan: its settings, its data and the state that it starts from."""
