"""What a trainer needs of the engine that makes its rollouts: sleep, new weights, and the routed experts."""
