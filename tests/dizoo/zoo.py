import dingen


def _of_the_zoo(registry):
    return [name for name in registry.names() if registry.package_of(name) == "dizoo"]


FAMILIES = [
    name
    for name in _of_the_zoo(dingen.ENV_REGISTRY)
    if not name.startswith(("gym_", "lbf", "rware", "pusht")) and name != "beacon"
]
CONFIGS = _of_the_zoo(dingen.CONFIG_REGISTRY)


def family(name, **settings):
    component = dingen.ENV_REGISTRY.get(name)
    return component(component.Config(type=name, **settings))
