"""The game of guess.py, played by an ordinary agent. It runs against any OpenAI-compatible server.

environment: {agent: "tasks/guess_agent.py:play", max_turns: 4}
"""

from typing import Any

from guess import Game
from openai import AsyncOpenAI

TURNS = 4


async def play(base_url: str, api_key: str, prompt: str, **row: Any) -> float:
    game = Game(row)
    messages: list[Any] = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(TURNS):
            response = await client.chat.completions.create(model="policy", messages=messages, max_tokens=8)
            reply = {"role": "assistant", "content": response.choices[0].message.content}
            hint = game.step(reply)
            if not isinstance(hint, str):
                return hint
            messages += [reply, {"role": "user", "content": hint}]
    return 0.0
