from collections import Counter

import needle.torch as torch
from tests.helpers import ROOT, close


def test_a_saved_counter_goes_on_counting(tmp_path):
    x = torch.ones(2)
    torch.save({"words": Counter(a=2), "shared": [x, x]}, tmp_path / "file")
    words = torch.load(tmp_path / "file")["words"]
    words.update(a=1)
    assert words == {"a": 3}


def test_a_checkpoint_of_the_first_release_with_torch_save_resumes():
    saved = torch.load(ROOT / "tests/fixtures/format_1_torch.safetensors")
    assert saved["epoch"] == 7 and saved["array"].tolist() == [0, 1, 2]
    assert isinstance(saved["bias"], torch.nn.Parameter)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    close(model.weight, [[0, 1]])  # from [1, 2], by two steps of 0.5
    assert optimizer.state[model.bias]["step"].item() == 2


def test_safetensors_are_read_under_any_name(tmp_path):
    x = torch.arange(4.0)
    torch.save({"all": x, "part": x[2:], "epoch": 3}, path := tmp_path / "a.safetensors")
    assert path.read_bytes()[8:9] == b"{"
    with open(path.rename(tmp_path / "a.pt"), "rb") as file:
        for saved in torch.load(file), torch.load(tmp_path / "a.pt", weights_only=False):
            saved["part"].zero_()
            assert saved["all"].tolist() == [0, 1, 0, 0] and saved["epoch"] == 3
