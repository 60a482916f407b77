"""What the scripts here share. None of them knows of Groupshot. Each runs until it is killed."""

import gc
import time

gc.set_threshold(100_000)  # or collecting takes a third of the time that torch needs to start

import torch

NUM_FEATURES = 8


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.01)  # leaves the cores to other tests
        inputs = torch.full([NUM_FEATURES], index % 7 / 7)
        return {"inputs": inputs, "labels": inputs.sum(0, keepdim=True)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = torch.nn.Linear(NUM_FEATURES, 16)
        self.head = torch.nn.Linear(16, 1)

    def forward(self, inputs, labels):
        return {"loss": (self.head(self.hidden(inputs).relu()) - labels).pow(2).mean()}


def batches(**options):
    return torch.utils.data.DataLoader(Samples(), batch_size=4, **options)


def train(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in loader:
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
