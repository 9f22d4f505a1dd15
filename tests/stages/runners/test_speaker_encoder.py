"""The diarizer's encoder on a GPU. Its weights are random, so that the test needs no download."""

import numpy as np
import pytest
import torch
from torch import nn

from omnistage.stages.speech.hearing.speaker_encoder import SpeakerEncoder
from support.sounds import hiss, hum


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_batch_gets_the_embeddings_of_its_clips_alone_on_a_cpu(tmp_path, device):
    torch.manual_seed(0)
    layers = nn.ModuleDict({"lstm": nn.LSTM(40, 256, 3), "linear": nn.Linear(256, 256)})
    for weight in layers.parameters():
        nn.init.normal_(weight, std=0.1 if weight.dim() > 1 else 0)  # the default makes every clip's embedding alike
    torch.save({"model_state": layers.state_dict()}, tmp_path / "encoder.pt")
    clips = [hum(120, 0.6, 2), hum(220, 1.5, 1), hiss(1)]
    encoder = SpeakerEncoder(tmp_path / "encoder.pt")
    alone = np.concatenate([encoder([clip]) for clip in clips])
    similarity = encoder.to(device)(clips) @ alone.T
    assert np.all(np.diag(similarity) > 0.9999)
    assert np.all(similarity[~np.eye(len(clips), dtype=bool)] < 0.99)
