"""What a swarm writes into a checkpoint, and the ways back from one."""
