"""An example for openenv_bridge.py: the game of guess.py as an OpenEnv server.

Run it with a Python that has openenv: python openenv_guess_server.py PORT
"""

import sys
from typing import Any

import uvicorn
from guess import Game, make_game
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

MAX_SESSIONS = 1024


class Guess(Action):
    message: str


class Hint(Observation):
    text: str


class GuessingGame(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, **_: Any) -> Hint:
        row = make_game(0, seed or 0)
        self.game = Game(row)
        return Hint(text=row["prompt"])

    def step(self, action: Guess, **_: Any) -> Hint:
        hint = self.game.step({"content": action.message})
        return Hint(text=hint) if isinstance(hint, str) else Hint(text="Right.", reward=hint, done=True)

    @property
    def state(self) -> State:
        return State()


app = create_fastapi_app(GuessingGame, Guess, Hint, max_concurrent_envs=MAX_SESSIONS)

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
