import torch
from torch import nn


class Encoder(nn.Module):
    """Its head is tied to its embeddings, and it takes up to 32 tokens."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 16), nn.Parameter(torch.randn(32, 16))
        self.mix, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)
        self.head = nn.Linear(16, 50, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids, mask, scale=1.0):
        x = self.norm(self.words(ids) + self.places[: ids.shape[1]])
        x = self.mix(x).tanh() * mask[..., None] * scale
        return {"logits": self.head(x), "pooled": x.sum(1)}


def tokens(batch, length):
    return torch.randint(50, (batch, length)), (torch.rand(batch, length) < 0.8).long()
