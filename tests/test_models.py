import pytest
import torch

from fedco.models import factory


def build(name, shape=(3, 32, 32), classes=10, projection=0):
    return factory.build(name, classes, torch.zeros(2, *shape), projection)


# The first two are the counts of the published architectures. ResNet-18 is torchvision's 11,689,512 with a 3×3 stem
# (−7,680) and 10 classes (−507,870).
@pytest.mark.parametrize(
    ("name", "count"),
    [("mobilenetv2", 2_296_922), ("cnn", 98_970), ("resnet18", 11_173_962), ("mlp", 3073 * 200 + 201 * 200 + 2010)],
)
def test_parameter_counts(name, count):
    assert sum(parameter.numel() for parameter in build(name)[0].parameters()) == count


@pytest.mark.parametrize("name", factory.BUILT_IN)
def test_models_fit_other_images_and_take_a_projection_head(name):
    model, head = build(name, (1, 9, 13), classes=7, projection=24)
    assert model.get_submodule(head).weight.shape == (7, 24)
    assert all(count == 0 for key, count in model.state_dict().items() if key.endswith("num_batches_tracked"))


def test_a_model_that_does_not_end_in_a_linear_layer_has_no_head():
    layers = torch.nn.Linear(4, 4), torch.nn.Conv2d(3, 10, 4), torch.nn.Flatten()
    assert build(torch.nn.Sequential(*layers), (3, 4, 4))[1] is None


def test_mobilenets_blocks_start_as_their_shortcuts():
    blocks = [block for block in build("mobilenetv2")[0] if getattr(block, "shortcut", None) is not None]
    assert len(blocks) == 14
    for block in blocks:
        x = torch.randn(2, block.body[0].in_channels, 4, 4)
        assert block(x).equal(block.shortcut(x))
