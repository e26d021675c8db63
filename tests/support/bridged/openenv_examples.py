"""One server for the shipped game at /, and for other kinds of OpenEnv environment. Run it with PORT."""

import sys

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv_guess_server import app


class Move(Action):
    steps: int


class Place(Observation):
    position: int
    goal: int


class Walk(Environment):
    """Each move costs 0.25, and the goal gives 1. It takes one session at a time."""

    state = State()

    def reset(self, seed=None, goal=5, **_):
        self.position, self.goal = 0, goal
        return Place(position=0, goal=goal, metadata={"secret": 4711})

    def step(self, action, **_):
        if action.steps < 0:
            raise ValueError("no way back")
        self.position += action.steps
        done = self.position == self.goal
        return Place(position=self.position, goal=self.goal, reward=done - 0.25, done=done)


class Counter(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        self.total, tools = 0, FastMCP("counter")

        @tools.tool
        def add(amount: int) -> str:
            """Add to the total."""
            self.total += amount
            return f"Total {self.total}"

        super().__init__(tools)

    def reset(self, **_):
        return Observation()

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if self.total == 5:
            observation.reward, observation.done = 1.0, True
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError


app.mount("/walk", create_fastapi_app(Walk, Move, Place))
app.mount("/counter", create_fastapi_app(Counter, CallToolAction, CallToolObservation, max_concurrent_envs=8))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
