import torch

import hostline as hl

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
scores, banned, text = torch.tensor([1.0, 9, 2, 7]), torch.zeros(4, dtype=torch.bool), []


def ban_repeats(token):  # any Python: it gets a NumPy array
    text.append(int(token))
    return [word in text for word in range(4)]


def step():
    token = scores.masked_fill(banned, -torch.inf).argmax()
    hl.call(ban_repeats, token, out=banned)  # the stream waits, and this thread does not


step()
if scores.is_cuda:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    step = graph.replay  # each replay runs ban_repeats
for _ in range(3):
    step()
hl.current_stream(scores.device).synchronize()
print(text)  # [1, 3, 2, 0]
