"""Other people's architectures, built small, each with a task on real data.

    case = zoo.CASES["transformers/gpt2"]
    model = case.build()
    inputs, target, loss = case.batch()
    gs.init(model, inputs, target, loss=loss)

A library is imported only when one of its models is built.
"""

from fnmatch import fnmatchcase

from benchmarks.zoo import assembled_models, timm_models, torchvision_models, transformers_models

CASES = {
    case.name: case
    for source in (transformers_models, timm_models, torchvision_models, assembled_models)
    for case in source.CASES
}


def select(part="development", only=("*",)):
    """The cases of that part ("development", "held-out" or "all") whose names match one of the globs."""
    return [
        case
        for case in CASES.values()
        if part in ("all", case.part) and any(fnmatchcase(case.name, glob) for glob in only)
    ]
