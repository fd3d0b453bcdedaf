"""Has transformers, diffusers or PEFT load a checkpoint's names and shapes, on the meta device, in a subprocess."""
