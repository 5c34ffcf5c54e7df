"""Data-parallel training over the ranks of a `torch.distributed` job."""
