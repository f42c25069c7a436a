"""Obtaining and checking the proofs of pre-release obligations (MG1-013)."""

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.gateway.exchange import Exchange
from ecl_sidecar.gateway.release import unproven


class Proofs:
    def check_declared(self, obligations: list[Json], response: Signed) -> None:
        raise unproven("The decision carries an obligation that the claim does not declare.")

    async def discharge(self, obligations: list[Json], exchange: Exchange) -> list[Json]:
        raise unproven("The decision carries an obligation that the claim does not declare.")
