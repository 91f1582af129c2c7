"""What `torchrun` starts on each machine of a pool: a keeper for each device, which lends its worker to one client."""
