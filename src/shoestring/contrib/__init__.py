"""What few runs need: other trainers' configs and checkpoints, and data from IPFS."""
