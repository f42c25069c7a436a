"""The deployment steps as the manual gives them."""

import re

from harness.machine import CHECKOUT


def documented_steps():
    return re.search(r"```sh\n(.*?)```", (CHECKOUT / "docs/deployment.md").read_text(), re.S)[1]
