"""What runs in every Python of the trainer's container as it starts: torchrun, the workers, and any other."""
