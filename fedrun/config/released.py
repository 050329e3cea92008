"""The names that the first release had. Users could take any other for files and arguments of
their own, so later names must give way to theirs. These lists never grow.
"""

import re

_CONFIGS = re.compile(
    r"""config
    | (algo|data|model)/custom
    | algo/(centralized|scaffold|fed(adagrad|adam|avg|avgm|nova|pa|prox|yogi))
    | data/(arrays|cifar10|cifar100|digits|fashion_mnist|fed_cifar100|femnist|images|leaf)
    | data/(least_squares|mnist|stackoverflow|synthetic_tags|table|text)
    | experiment/(fedpa_cifar100|fedpa_stackoverflow|least_squares|ntk_resnet56|ntk_theorem)
    | model/(cnn|lr|mlp|resnet18|resnet18_tff|resnet56|two_layer)
    | partition/(auto|dirichlet|iid|natural|pachinko|shards)
    | tuned/fed(adagrad|adam|avgm|yogi)
        _(cifar100|fed_cifar100|femnist|stackoverflow|synthetic_tags|text)""",
    re.VERBOSE,
)
_SETTINGS = re.compile(
    r"""algo\.(burn_in_rounds|burn_in_epochs|shrinkage|mu)
    | model\.(bias|width|scale|norm)
    | data\.(path|label|client|text|features|categorical|decimal|task|max_words|max_tags)
    | data\.(min_client_size|max_client_size|test_fraction|val_fraction|split_by|train_size)
    | data\.(augment|image_size|unit_norm|binary|clients|rows|dimensions|noise)""",
    re.VERBOSE,
)


def has_config(name: str) -> bool:
    return bool(_CONFIGS.fullmatch(name))


def has_setting(key: str) -> bool:
    return bool(_SETTINGS.fullmatch(key))
