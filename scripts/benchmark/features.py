import json

from scripts.benchmark.compare import SERVER


def echo_claim(name="echo", more=""):
    return f'[servers.{name}]\ncommand = {json.dumps(SERVER)}\ngrant = "allow"\n{more}\n'


def run(separate, options): ...
