"""The tensors that each known architecture calls for, and how a checkpoint falls short of them."""
