"""An example for verifiers_bridge.py: the game of guess.py as a verifiers taskset, with an environment."""

import itertools
from collections.abc import Iterator

import verifiers.v1 as vf
from guess import Game, make_game

__all__ = ["GuessEnv", "GuessTaskset"]

TURNS = 4


class GuessData(vf.TaskData):
    secret: int
    low: int
    high: int


class GuessTask(vf.Task[GuessData]):
    @vf.reward
    async def found(self, trace: vf.Trace) -> float:
        return float(Game(self.data.model_dump()).step({"content": trace.last_reply}) == 1.0)


class GuessTaskset(vf.Taskset[GuessTask, vf.TasksetConfig]):
    INFINITE = True

    def load(self) -> Iterator[GuessTask]:
        for seed in itertools.count():
            yield GuessTask(GuessData(**make_game(seed, seed), system_prompt="Be brief."), self.config.task)


class GuessEnv(vf.Env[vf.SingleAgentEnvConfig]):
    async def run(self, task: GuessTask, agents: vf.Agents) -> None:
        game = Game(task.data.model_dump())
        async with agents.agent.interaction(task) as interaction:
            segment = await interaction.turn()
            for _ in range(TURNS - 1):
                if segment.terminated or not isinstance(hint := game.step({"content": segment.last_reply}), str):
                    break
                segment = await interaction.turn(hint)
