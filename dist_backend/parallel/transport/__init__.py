"""How bytes get from one worker to another: torch's process groups (NCCL, gloo), or buffers that the workers share."""
