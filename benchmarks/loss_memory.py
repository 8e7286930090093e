"""The whole process's peak memory for one forward and backward pass on the CPU, at d = 768.

python benchmarks/loss_memory.py 65536     # on Linux
"""

import math
import sys
import time
from pathlib import Path

import torch

from siglip_train import sigmoid_loss

size = int(sys.argv[1])
image, text = (torch.randn(size, 768, requires_grad=True) for _ in range(2))
log_scale, bias = (torch.tensor(value, requires_grad=True) for value in (math.log(10), -10.0))
start = time.perf_counter()
loss = sigmoid_loss(image, text, log_scale, bias)
loss.backward()
seconds = time.perf_counter() - start
# getrusage would count the peak of the program that started this one, too.
status = Path("/proc/self/status").read_text()
peak = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9
print(f"n = {size}: loss {loss.item():.4f}, {seconds:.1f} s, peak {peak:.2f} GB")
