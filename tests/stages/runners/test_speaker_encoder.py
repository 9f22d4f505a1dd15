"""The diarizer's encoder. Its weights are random, so that the tests need no download."""

import pickle
from pathlib import Path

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


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_weights_file_cannot_run_code(tmp_path, zipped):
    file = tmp_path / "encoder.pt"
    torch.save({"model_state": Touch(tmp_path / "ran")}, file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(pickle.UnpicklingError):
        SpeakerEncoder(file)
    assert not (tmp_path / "ran").exists()
