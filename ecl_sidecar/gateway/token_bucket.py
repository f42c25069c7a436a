"""Back-pressure on floods, so that neither refusals nor large calls fill the disk quickly."""

import anyio


class Allowance:
    """A whole period's worth may go at once. After that, spenders share the rate evenly."""

    def __init__(self, period_seconds: int) -> None:
        self._period = period_seconds
        self._spent, self._at = 0.0, 0.0
        self._debtors = 0
        self._forgiven = anyio.Event()

    def overdrawn(self, amount: int, limit: int) -> bool:
        """Spends the amount, if that much is left."""
        now = anyio.current_time()
        self._spent = max(0.0, self._spent - (now - self._at) * limit / self._period)
        self._at = now
        over = self._spent + amount > limit
        self._spent = min(self._spent + amount, limit)
        return over

    async def pay(self, amount: int, limit: int, turn: anyio.Lock) -> None:
        """Waits as long as the amount takes to earn. `turn` is the connection's own."""
        async with turn:
            self._debtors += 1
            try:
                with anyio.move_on_after(self._debtors * amount * self._period / limit):
                    await self._forgiven.wait()
            finally:
                self._debtors -= 1

    def forgive(self) -> None:
        """Ends every wait, so that a flood cannot hold up a stop."""
        self._forgiven.set()
