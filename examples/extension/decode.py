"""Python and C++ take turns in one decoding step, which is one CUDA graph on a GPU.

python decode.py [TRACE_FILE]
"""

import sys

import sampler
import torch

import hostline as hl

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
scores, biased = torch.tensor([1.0, 9, 2, 7, 5]), torch.zeros(5)
token, banned = torch.zeros(1, dtype=torch.int64), torch.zeros(5, dtype=torch.bool)
text: list[int] = []


def ban_repeats(token):
    text.append(token.item())
    return [word in text for word in range(5)]


def step() -> hl.Task:
    task = hl.call(sampler.add_bias, scores, out=biased, name="add_bias")  # Python queues C++
    sampler.pick_token(biased.masked_fill(banned, -torch.inf), token)  # C++ queues C++
    hl.call(ban_repeats, token, out=banned)  # Python queues Python
    return task


device = hl.device(scores.device)
stream = hl.current_stream(device)
with device.profile(sys.argv[1] if len(sys.argv) > 1 else "decode.json"):
    step()
    if scores.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            bias = step()
        graph.replay()
        bias.feed(token=0, amount=100.0)  # This reaches the C++ function in later replays.
        graph.replay()
    else:
        step()
        step()
    stream.synchronize()
print(text)  # [1, 3, 0] on a GPU, and [1, 3, 4] on the CPU

# The script may end with work pending: the exit lets both languages' work finish.
sampler.pick_token(scores, token, stream)
hl.notify(lambda token: print("at exit:", token.item()), token, stream=stream)
