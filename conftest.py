"""For the library's tests and the plugins' alike."""

import torch

torch.set_num_threads(1)
