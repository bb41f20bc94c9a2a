"""Every private PyTorch API that the package uses, apart from Inductor's in `lowerings`."""

import torch

assert_async = torch._assert_async
