"""Files of torch.save, read without torch and without running any of their code."""
