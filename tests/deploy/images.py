"""The Dockerfile, and test machines that are set up as its images would be."""

import re
import shlex

from tests.deploy.guide import ROOT


def instructions(target):
    """Each keyword and its text, for this stage and those that it builds on."""
    text = (ROOT / "deploy/images/Dockerfile").read_text().replace("\\\n", " ")
    stages = {}
    for keyword, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        if keyword == "FROM":
            parent, name = rest.split(" AS ")
            stages[name] = list(stages.get(parent, []))
        else:
            stages[name].append((keyword, rest))
    return stages[target]


def container(network, name, image, variables, **options):
    """Follows every step but the installs. What it runs from then on, it runs as the image's user."""
    machine, settings = network.add(name, **options), {}
    for keyword, rest in instructions(image.rpartition(":")[2]):
        if keyword == "RUN" and not rest.startswith(("apt-get", "pip")):
            machine.run(rest)
        elif keyword == "ENV":
            machine.environment |= dict(pair.split("=", 1) for pair in shlex.split(rest))
        settings[keyword] = rest
    machine.user = int(settings["USER"].partition(":")[0])
    machine.environment |= {"HOME": settings["WORKDIR"], **variables}
    return machine
