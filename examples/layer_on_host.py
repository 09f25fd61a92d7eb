import torch

from hostline.torch import OnHost

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
model[1] = OnHost(model[1])  # this layer and its weights stay on the host

step = torch.compile(model.to(device), mode="reduce-overhead", fullgraph=True)  # one CUDA graph
with torch.no_grad():
    print(step(torch.ones(1, 8, device=device)).shape)
