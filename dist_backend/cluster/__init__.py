"""What `torchrun` starts on each machine of a pool: an agent for each device, which lends its worker to one client."""
